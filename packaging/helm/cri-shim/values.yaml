image:
  # Where you have pushed the image that `cargo xtask package` builds.
  repository: cri-shim
  # The chart's appVersion if empty.
  tag: ""
  # Such as sha256:…. It takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Of the isolation policy, for the namespaces in auto_namespaces. audit isolates no pod there, and
# reports what enforce would do and refuse. In both, the Namespace label cri-shim/userns covers
# further namespaces, and pull errors are explained. off switches every feature off.
mode: audit

# Any other key of /etc/cri-shim/config.toml. The release's own namespace is always exempt.
config:
  userns:
    # auto gives each node a range for every pod that its kubelet may run.
    pool: auto
    auto_namespaces: []
    exempt_namespaces: [kube-system]
    # Their pods are isolated too, and their privileged containers are privileged in the pod only.
    privileged_namespaces: []

# Another mode or config for some nodes. The first pool that selects a node counts.
pools: []
# - name: gpu
#   nodeSelector: {node-pool: gpu}
#   config: {cpu: {reserved: "0-3"}}

# Puts cri-shim-oci before runc and crun, which takes one restart of the runtime.
wrapper: true

# Gives the shim the kubelet's kubeconfig, for namespaces' labels, pods' conditions, Events and LimitedSwap.
apiAccess: true

# Admission policies, from Kubernetes 1.30.
door:
  # Keeps an enforced namespace's pods off the nodes that are not verified to isolate them.
  enabled: true
  # Of the taint that steers pods away from those nodes. NoSchedule keeps all other pods away too.
  taintEffect: PreferNoSchedule
  # Denies a pod that the node would refuse, and warns of such workloads.
  checkManifests: true

# For a change that restarts something. A change of policy reaches all nodes at once.
rollout:
  # The first node must stay sound for this long.
  canarySeconds: 30
  # How many nodes change at once after that, as a number or a share.
  batch: 10%
  # A node that takes longer is reported, and holds up no other.
  timeoutSeconds: 600
  # Nodes whose failure as the canary is their own fault, and so stops no rollout.
  faultyNodes: []

# The releases whose nodes this one may take.
takeOverFrom: []

uninstall:
  # Takes the shim off this release's nodes. `helm uninstall` alone leaves it, and the chart's pods.
  enabled: false
  # Even where pods would then restart as host root or without their devices.
  force: false

metrics:
  # Serves the metrics on this port of every node and of the controller, without authentication.
  enabled: false
  port: 9746
  # PodMonitors and the alert rules, for the Prometheus Operator. It implies `enabled`.
  podMonitor: false
  labels: {}

# For nodes that cannot reach the API server through its Service.
apiServer:
  host: ""
  port: 443

# These are for the manager on each node.
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
resources:
  requests: {cpu: 5m, memory: 32Mi}

# These are for all of the chart's pods.
priorityClassName: system-node-critical
podLabels: {}
podAnnotations: {}

controller:
  hostNetwork: false
  nodeSelector: {}
  # Beside those for control-plane nodes and the chart's own taints.
  tolerations: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}
