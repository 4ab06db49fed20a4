{{- $values := include "cri-shim.values" . | fromJson -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "cri-shim.keptMetadata" (list . "") | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    matchLabels:
      {{- include "cri-shim.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A new pod changes nothing on its node before the controller gives it a turn. With any less,
      # dead nodes would stop the rollout.
      maxUnavailable: 100%
  template:
    metadata:
      {{- include "cri-shim.podMetadata" (list . "cri-shim.selector") | nindent 6 }}
    spec:
      {{- include "cri-shim.podSpec" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name | quote }}
      # So that it can run on a new node before the pod network does, and can ask systemd.
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      {{- if $values.uninstall.enabled }}
      # Also the nodes that an earlier selector chose. Those of another release are left alone.
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") (pick $values.nodeSelector "kubernetes.io/arch") | toJson }}
      tolerations: [{operator: Exists}]
      {{- else }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      affinity: {{ .Values.affinity | default dict | toJson }}
      tolerations: {{ concat (.Values.tolerations | default list) (include "cri-shim.ownTolerations" . | fromYamlArray) | toJson }}
      {{- end }}
      containers:
        - name: manager
          {{- include "cri-shim.image" . | nindent 10 }}
          args:
            - manage-node
            - run
            - --release={{ .Release.Name }}
            - {{ printf "--image=%s" $values.imageReference | replace "$" "$$" | quote }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            {{- include "cri-shim.env" . | nindent 12 }}
          {{- if and $values.metrics.enabled (not $values.uninstall.enabled) }}
          # The shim serves it, on the node's network.
          ports:
            - {name: metrics, containerPort: {{ $values.metrics.port }}}
          {{- end }}
          readinessProbe:
            exec:
              command: [/usr/bin/cri-shim, manage-node, ready]
            periodSeconds: 10
            timeoutSeconds: 10
          resources: {{ .Values.resources | default dict | toJson }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            - {name: state, mountPath: /run/manage-node}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: state
          emptyDir: {}
        {{- include "cri-shim.token" . | nindent 8 }}
---
# GKE admits a pod of these classes only in a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "cri-shim.keptMetadata" (list . "") | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
