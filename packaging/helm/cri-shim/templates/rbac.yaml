{{- range $suffix := list "" "-controller" }}
{{- $name := printf "%s%s" $.Release.Name $suffix }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cri-shim.metadata" (list $ $suffix) | nindent 2 }}
  namespace: {{ $.Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "cri-shim.metadata" (list $ $suffix) | nindent 2 }}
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
  {{- include "cri-shim.metadata" (list $ $suffix) | nindent 2 }}
  namespace: {{ $.Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ $.Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "cri-shim.metadata" (list $ $suffix) | nindent 2 }}
rules:
  # An admission policy confines the patches to the chart's own marks.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  {{- if $suffix }}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [{{ printf "%s-known-nodes" $.Release.Name | quote }}]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "cri-shim.metadata" (list $ $suffix) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
# The shim reads namespaces' labels with the kubelet's credentials, and so depends on no pod. It is
# granted even while labels are switched off, since a node reads them until it has had its turn.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "cri-shim.metadata" (list . "-labels") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "cri-shim.metadata" (list . "-labels") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ printf "%s-labels" .Release.Name | quote }}}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# It is bound to nobody. The controller lists the Nodes in it, for the door's check of nodeName.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "cri-shim.metadata" (list . "-known-nodes") | nindent 2 }}
