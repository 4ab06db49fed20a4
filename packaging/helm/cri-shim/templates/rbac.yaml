apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cri-shim.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
---
# Lets one node at a time change.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "cri-shim.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "cri-shim.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ .Release.Name | quote }}]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "cri-shim.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name | quote }}, namespace: {{ .Release.Namespace | quote }}}
---
# For the label and the taint. Events are sent with the kubelet's own credentials.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "cri-shim.metadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "cri-shim.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name | quote }}, namespace: {{ .Release.Namespace | quote }}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
---
# RBAC cannot say "only its own node".
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "cri-shim.metadata" . | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: is-the-manager
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}"
  validations:
    - expression: object.metadata.name in request.userInfo.extra["authentication.kubernetes.io/node-name"]
      message: cri-shim's manager may change only the node that it runs on
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "cri-shim.metadata" . | nindent 2 }}
spec:
  policyName: {{ .Release.Name | quote }}
  validationActions: [Deny]
{{- end }}
