{{- include "cri-shim.check" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cri-shim.keptMetadata" (list . "") | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
data:
  values.json: {{ include "cri-shim.values" . | quote }}
