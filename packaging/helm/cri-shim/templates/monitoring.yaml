{{- $values := include "cri-shim.values" . | fromJson }}
{{- if and $values.metrics.podMonitor (not $values.uninstall.enabled) }}
{{- $labels := .Values.metrics.labels | default dict | toJson }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels:
      {{- include "cri-shim.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: cri-shim}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ printf "%s-controller" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels:
      {{- include "cri-shim.controllerSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: cri-shim-controller}
        - {action: replace, targetLabel: instance, replacement: {{ .Release.Name | quote }}}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ $labels }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
