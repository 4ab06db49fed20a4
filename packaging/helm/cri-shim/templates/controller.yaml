{{- $values := include "cri-shim.values" . | fromJson -}}
{{- $own := .Values.controller | default dict -}}
{{- /* On a node's own network, the shim has the metrics' port. */ -}}
{{- $port := add (int $values.metrics.port) (ternary 1 0 ($own.hostNetwork | default false)) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "cri-shim.keptMetadata" (list . "-controller") | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: 1
  # The old pod stays until the new one has run this long, and so can report an image that is bad.
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- include "cri-shim.controllerSelector" . | nindent 6 }}
  template:
    metadata:
      {{- include "cri-shim.podMetadata" (list . "cri-shim.controllerSelector") | nindent 6 }}
    spec:
      {{- include "cri-shim.podSpec" . | nindent 6 }}
      serviceAccountName: {{ printf "%s-controller" .Release.Name | quote }}
      hostNetwork: {{ $own.hostNetwork | default false }}
      dnsPolicy: Default
      nodeSelector: {{ merge dict ($own.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") (pick $values.nodeSelector "kubernetes.io/arch") | toJson }}
      tolerations:
        {{- include "cri-shim.ownTolerations" . | nindent 8 }}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        {{- range $own.tolerations }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: controller
          {{- include "cri-shim.image" . | nindent 10 }}
          args:
            - manage-rollout
            - --release={{ .Release.Name }}
            {{- if $values.metrics.enabled }}
            - --metrics-address=0.0.0.0:{{ $port }}
          ports:
            - {name: metrics, containerPort: {{ $port }}}
            {{- end }}
          env:
            {{- include "cri-shim.env" . | nindent 12 }}
          resources: {{ $own.resources | default dict | toJson }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes:
        {{- include "cri-shim.token" . | nindent 8 }}
