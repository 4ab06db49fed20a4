apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "cri-shim.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    matchLabels:
      {{- include "cri-shim.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A node that fails stays unready, and so stops a rollout. A removal waits for no node.
      maxUnavailable: {{ ternary "100%" 1 .Values.uninstall.enabled }}
  template:
    metadata:
      labels:
        {{- include "cri-shim.selector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      automountServiceAccountToken: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # So that it can run on a new node before the pod network does, and can ask systemd.
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      terminationGracePeriodSeconds: 5
      {{- if .Values.uninstall.enabled }}
      # Also the nodes that an earlier selector chose.
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      {{- else }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ append .Values.tolerations (dict "key" "cri-shim/not-ready" "operator" "Exists") | toJson }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: manager
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - manage-node
            - run
            - --lease={{ .Release.Name }}
            {{- if .Values.uninstall.enabled }}
            - --uninstall
            {{- end }}
            {{- if .Values.uninstall.force }}
            - --force
            {{- end }}
            {{- if not .Values.wrapper }}
            - --no-wrapper
            {{- end }}
            {{- if not .Values.apiAccess }}
            - --no-api-access
            {{- end }}
          env:
            # Not a ConfigMap, which would change on all nodes at once.
            - name: CRI_SHIM_WANTED_CONFIG
              value: {{ include "cri-shim.config" . | replace "$" "$$" | quote }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: REVISION
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['controller-revision-hash']"}}
            {{- with .Values.apiServer.host }}
            - name: KUBERNETES_SERVICE_HOST
              value: {{ quote . }}
            - name: KUBERNETES_SERVICE_PORT
              value: {{ quote $.Values.apiServer.port }}
            {{- end }}
          {{- if include "cri-shim.servesMetrics" . }}
          # The shim serves it, on the node's network.
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- end }}
          readinessProbe:
            exec:
              command: [/usr/bin/cri-shim, manage-node, ready]
            periodSeconds: 10
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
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
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
