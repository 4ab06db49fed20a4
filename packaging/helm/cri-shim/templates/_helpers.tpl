{{- define "cri-shim.selector" -}}
app.kubernetes.io/name: cri-shim
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "cri-shim.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "cri-shim.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "cri-shim.servesMetrics" -}}
{{- if or .Values.metrics.enabled .Values.metrics.podMonitor }}true{{ end }}
{{- end }}

{{/* The configuration file's keys. JSON, since Helm would write a whole number as 1.0 in TOML. */}}
{{- define "cri-shim.config" -}}
{{- $config := deepCopy .Values.config }}
{{- $userns := $config.userns | default dict }}
{{- $_ := set $userns "exempt_namespaces" (append ($userns.exempt_namespaces | default list) .Release.Namespace | uniq) }}
{{- /* Only the isolation policy is audited, so that pull errors lose their secrets from the first day. */}}
{{- $_ := set $userns "mode" ($userns.mode | default .Values.mode) }}
{{- $_ := set $config "userns" $userns }}
{{- $_ := set $config "mode" (eq .Values.mode "off" | ternary "off" ($config.mode | default "enforce")) }}
{{- if include "cri-shim.servesMetrics" . }}
{{- $_ := set $config "metrics_address" (printf "0.0.0.0:%d" (int .Values.metrics.port)) }}
{{- end }}
{{- toJson $config }}
{{- end }}
