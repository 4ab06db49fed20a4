# Example Prometheus rules. They assume a scrape job called cri-shim and, with the Helm chart, one
# called cri-shim-controller.
groups:
- name: cri-shim
  rules:
  - alert: CriShimBypassed
    # A kubelet stays connected, and lists containers every second. Without a kubelet, keep only the second half.
    expr: cri_shim_kubelet_connections == 0 or cri_shim_seconds_since_last_call > 60
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: The kubelet does not call cri-shim, so new pods get no edits
      description: Run `cri-shim doctor` on {{ $labels.instance }}.
  - alert: CriShimDown
    # The chart's controller names the nodes that still wait for the shim.
    expr: >-
      up{job="cri-shim"} == 0 unless on (instance)
      label_replace(cri_shim_node_without_metrics, "instance", "$1", "node", "(.+)")
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: cri-shim does not answer on {{ $labels.instance }}
  - alert: CriShimRefuses
    expr: sum by (instance) (increase(cri_shim_refusals_total{mode="enforce"}[10m])) > 0
    labels: {severity: warning}
    annotations:
      summary: A pod or a container was refused on {{ $labels.instance }}; its events say why
  - alert: CriShimRepairs
    expr: increase(cri_shim_repairs_total[30m]) > 3
    labels: {severity: warning}
    annotations:
      summary: Something on {{ $labels.instance }} keeps changing {{ $labels.feature }} limits
  - alert: CriShimUnverified
    expr: increase(cri_shim_unverified_total{reason="unreadable"}[30m]) > 0
    labels: {severity: warning}
    annotations:
      summary: Containers on {{ $labels.instance }} could not be verified; `cri-shim status` names them
  - alert: CriShimPoolNearlyFull
    expr: cri_shim_pool_used{pool="id_ranges"} / cri_shim_pool_size > 0.9
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Few id ranges are left on {{ $labels.instance }}
  - alert: CriShimConfigStale
    expr: cri_shim_config_is_stale == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The configuration file on {{ $labels.instance }} is bad, cut off or missing; an earlier one is in force
  - alert: CriShimConfigCopyMissing
    expr: cri_shim_config_copy_is_missing == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The last good configuration cannot be saved on {{ $labels.instance }}; check its state_dir
  - alert: CriShimUnisolatedPods
    expr: cri_shim_unisolated_pods{mode="enforce"} > 0
    for: 10m
    labels: {severity: critical}
    annotations:
      summary: Pods that the policy covers run as host root on {{ $labels.instance }}
      description: They predate the policy. `cri-shim status` lists which to re-create.
  - alert: CriShimPodWatchFailing
    expr: cri_shim_pod_watch_is_failing == 1
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: New pods on {{ $labels.instance }} get no swap limit from their manifests
  - alert: CriShimPullStalled
    expr: cri_shim_pulls_stalled > 0
    for: 1m
    labels: {severity: warning}
    annotations:
      summary: A pull on {{ $labels.instance }} has stopped moving; `cri-shim status` names it
  - alert: CriShimLayerLost
    expr: increase(cri_shim_layer_losses_total[30m]) > 0
    labels: {severity: warning}
    annotations:
      summary: A volume's FUSE layer died on {{ $labels.instance }}, and its containers were restarted
  - alert: CriShimSlow
    expr: >-
      histogram_quantile(0.99, sum by (instance, le) (rate(
      cri_shim_call_duration_seconds_bucket{share="shim",method="CreateContainer"}[10m]))) > 2
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Creates wait in cri-shim on {{ $labels.instance }}; `cri-shim status` shows for whom
  - alert: CriShimLabelWatchFailing
    expr: cri_shim_label_watch_is_failing == 1
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: Namespaces' labels cannot be read on {{ $labels.instance }}, so new pods are refused there
  - alert: CriShimRolloutHalted
    expr: cri_shim_rollout_halted == 1
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: A bad release has stopped at its canary; `cri-shim cluster status` says why
  - alert: CriShimNodesFailed
    expr: cri_shim_nodes{state=~"failed|unfit|unsupported"} > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} nodes are {{ $labels.state }}; `cri-shim cluster status` names them"
  - alert: CriShimNodesLag
    expr: cri_shim_nodes{state="lagging"} > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The chart's pods on {{ $value }} nodes do not report; their image may be bad
  - alert: CriShimControllerDown
    expr: up{job="cri-shim-controller"} == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The chart's controller does not answer, so no rollout goes on
