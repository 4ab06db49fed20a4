image:
  # Where you have pushed the image that `cargo xtask package` builds.
  repository: cri-shim
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Of the isolation policy. audit isolates no pod, and reports what enforce would do and refuse. In
# both, pull errors are explained and lose their secrets. off switches every feature off.
mode: audit

# Any other key of /etc/cri-shim/config.toml. The release's own namespace is always exempt.
config:
  userns:
    pool: "1048576:7208960"
    auto_namespaces: []
    exempt_namespaces: [kube-system]

# Puts cri-shim-oci before runc and crun, which takes one restart of the runtime.
wrapper: true

# Gives the shim the kubelet's kubeconfig, for Events on pods and for LimitedSwap.
apiAccess: true

uninstall:
  # Takes the shim off every node. `helm uninstall` alone leaves the nodes as they are.
  enabled: false
  # Even where pods would then restart as host root or without their devices.
  force: false

metrics:
  # Serves the metrics on this port of every node, without authentication.
  enabled: false
  port: 9746
  # A PodMonitor and the alert rules, for the Prometheus Operator. It implies `enabled`.
  podMonitor: false
  labels: {}

# For nodes that cannot reach the API server through its Service.
apiServer:
  host: ""
  port: 443

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
resources:
  requests: {cpu: 5m, memory: 32Mi}
