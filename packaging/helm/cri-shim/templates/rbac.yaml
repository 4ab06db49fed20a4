{{- range $suffix := list "" "-controller" }}
{{- $name := printf "%s%s" $.Release.Name $suffix }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cri-shim.keptMetadata" (list $ $suffix) | nindent 2 }}
  namespace: {{ $.Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "cri-shim.keptMetadata" (list $ $suffix) | nindent 2 }}
  namespace: {{ $.Release.Namespace | quote }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $.Release.Name | quote }}], verbs: [list, watch]}
  {{- if $suffix }}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "cri-shim.keptMetadata" (list $ $suffix) | nindent 2 }}
  namespace: {{ $.Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ $.Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "cri-shim.keptMetadata" (list $ $suffix) | nindent 2 }}
rules:
  # An admission policy confines the patches to the chart's own marks.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  {{- if $suffix }}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [{{ printf "%s-memory" $.Release.Name | quote }}]
    verbs: [list, watch, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "cri-shim.keptMetadata" (list $ $suffix) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
# The shim reads namespaces' labels with the kubelet's credentials, and so depends on no pod. The
# right outlasts the release, since a node that has missed the removal would refuse new pods without it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "cri-shim.metadata" (list . "-labels") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "cri-shim.metadata" (list . "-labels") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ printf "%s-labels" .Release.Name | quote }}}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# It is bound to nobody. In it the controller keeps the Nodes' names, for the door, and what has halted a rollout.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "cri-shim.keptMetadata" (list . "-memory") | nindent 2 }}
