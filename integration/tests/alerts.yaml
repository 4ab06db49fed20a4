# Cases for `promtool test rules`, which the lint tier runs. In each, all is well for ten minutes.
# Then one thing goes wrong, and its alert alone fires.
rule_files: [../../packaging/alerts.yaml]
evaluation_interval: 1m
tests:
- interval: 1m
  input_series:
  - {series: 'cri_shim_kubelet_connections', values: 1x10 0x20}
  promql_expr_test:
  - &quiet {expr: ALERTS, eval_time: 10m, exp_samples: []}
  - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
    eval_time: 14m
    exp_samples: [{labels: '{alertname="CriShimBypassed"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_seconds_since_last_call', values: 1x10 61+60x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 14m
    exp_samples: [{labels: '{alertname="CriShimBypassed"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'up{job="cri-shim"}', values: 1x10 0x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 14m
    exp_samples: [{labels: '{alertname="CriShimDown"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_refusals_total{method="StartContainer",mode="enforce"}', values: 0x10 1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 11m
    exp_samples: [{labels: '{alertname="CriShimRefuses"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_repairs_total{feature="cpu"}', values: 0x10 1+1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 15m
    exp_samples: [{labels: '{alertname="CriShimRepairs"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_unverified_total{reason="unreadable"}', values: 0x10 1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 11m
    exp_samples: [{labels: '{alertname="CriShimUnverified"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_pool_used{pool="id_ranges"}', values: 99x10 100x20}
  - {series: 'cri_shim_pool_size{pool="id_ranges"}', values: 110x31}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 22m
    exp_samples: [{labels: '{alertname="CriShimPoolNearlyFull"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_config_is_stale', values: 0x10 1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 17m
    exp_samples: [{labels: '{alertname="CriShimConfigStale"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_config_copy_is_missing', values: 0x10 1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 17m
    exp_samples: [{labels: '{alertname="CriShimConfigCopyMissing"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_unisolated_pods{mode="enforce"}', values: 0x10 1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 22m
    exp_samples: [{labels: '{alertname="CriShimUnisolatedPods"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_pod_watch_is_failing', values: 0x10 1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 22m
    exp_samples: [{labels: '{alertname="CriShimPodWatchFailing"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_pulls_stalled', values: 0x10 1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 13m
    exp_samples: [{labels: '{alertname="CriShimPullStalled"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_layer_losses_total', values: 0x10 1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 11m
    exp_samples: [{labels: '{alertname="CriShimLayerLost"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_call_duration_seconds_bucket{share="shim",method="CreateContainer",le="1.6384"}', values: 0x31}
  - {series: 'cri_shim_call_duration_seconds_bucket{share="shim",method="CreateContainer",le="6.5536"}', values: 0x10 1+1x20}
  - {series: 'cri_shim_call_duration_seconds_bucket{share="shim",method="CreateContainer",le="+Inf"}', values: 0x10 1+1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 22m
    exp_samples: [{labels: '{alertname="CriShimSlow"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_label_watch_is_failing', values: 0x10 1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 14m
    exp_samples: [{labels: '{alertname="CriShimLabelWatchFailing"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_rollout_halted', values: 0x10 1x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 13m
    exp_samples: [{labels: '{alertname="CriShimRolloutHalted"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_nodes{state="failed"}', values: 0x10 2x20}
  - {series: 'cri_shim_nodes{state="ready"}', values: 5x31}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 17m
    exp_samples: [{labels: '{alertname="CriShimNodesFailed"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'cri_shim_nodes{state="lagging"}', values: 0x10 2x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 27m
    exp_samples: [{labels: '{alertname="CriShimNodesLag"}', value: 1}]
- interval: 1m
  input_series:
  - {series: 'up{job="cri-shim-controller"}', values: 1x10 0x20}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 17m
    exp_samples: [{labels: '{alertname="CriShimControllerDown"}', value: 1}]
# A node that waits for its turn is not down, and its neighbour is.
- interval: 1m
  input_series:
  - {series: 'up{job="cri-shim",instance="a"}', values: 0x31}
  - {series: 'up{job="cri-shim",instance="b"}', values: 1x10 0x20}
  - {series: 'cri_shim_node_without_metrics{instance="x",node="a"}', values: 1x31}
  promql_expr_test:
  - *quiet
  - expr: *firing
    eval_time: 14m
    exp_samples: [{labels: '{alertname="CriShimDown"}', value: 1}]
