{{- if include "cri-shim.hasAdmission" . }}
{{- $isOn := (include "cri-shim.values" . | fromJson).door.enabled }}
{{- $policy := include "cri-shim.policy" . | fromJson }}
{{- $verified := "cri-shim.node-restriction.kubernetes.io/verified" }}
# It runs once for each Node that lacks the digest of this very policy, and judges that Node by
# what it says it enforces. So a node that lags, or is another release's, takes the pods that it can isolate.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "cri-shim.metadata" (list . "-door") | nindent 2 }}
spec:
  paramKind: {apiVersion: v1, kind: Node}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding, bindings]}
  matchConditions:
    - name: is-for-this-node
      expression: >-
        params.metadata.name == (request.kind.kind == 'Pod' ? dyn(object).spec.?nodeName.orValue('') : dyn(object).target.name)
    # No kubelet runs one.
    - name: is-no-mirror
      expression: >-
        request.kind.kind != 'Pod' || !object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()
  variables:
    {{- include "cri-shim.coverage" . | nindent 4 }}
    - name: isVerified
      expression: params.metadata.?labels[?'{{ $verified }}'].hasValue()
    {{- range $name, $key := dict "nodeEnforces" "enforced" "nodeExempts" "exempt" }}
    - name: {{ $name }}
      expression: >-
        request.namespace.matches('^(' + params.metadata.?annotations[?'cri-shim/{{ $key }}-namespaces'].orValue('')
        .replace('*', '.*').replace('?', '.').replace(',', '|') + ')$')
    {{- end }}
    - name: nodeFollowsLabel
      expression: variables.labelEnforces && params.metadata.?annotations[?'cri-shim/reads-labels'].hasValue()
  validations:
    - expression: >-
        !variables.isEnforced ||
        variables.isVerified && !variables.nodeExempts && (variables.nodeEnforces || variables.nodeFollowsLabel)
      reason: Forbidden
      messageExpression: >-
        'cri-shim: the node ' + params.metadata.name + ' is not verified to isolate the pods of ' +
        request.namespace + '; choose another node, or have an operator run `cri-shim cluster status`'
---
# The first policy cannot see a Node that has yet to register, and its kubelet would start the pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "cri-shim.metadata" (list . "-node-name") | nindent 2 }}
spec:
  paramKind: {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: names-a-node
      expression: >-
        object.spec.?nodeName.orValue('') != '' &&
        !object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()
  variables:
    {{- include "cri-shim.coverage" . | nindent 4 }}
  validations:
    - expression: >-
        !variables.isEnforced || has(params.rules) && dyn(params.rules) != null &&
        params.rules.exists(rule, object.spec.nodeName in rule.?resourceNames.orValue([]))
      reason: Forbidden
      messageExpression: >-
        'cri-shim: no node ' + object.spec.nodeName + ' is known, so it is not verified to isolate the pods of ' +
        request.namespace + '; leave out nodeName, or wait until that node has joined'
{{- /* Each has two bindings, so that no policy runs for unlabelled namespaces unless a pattern is enforced. */}}
{{- $enforcing := list
  (dict "key" "cri-shim/userns" "operator" "Exists")
  (dict "key" "cri-shim/userns" "operator" "NotIn" "values" (list "audit")) }}
{{- range $by := list "label" "pattern" }}
{{- $namespaces := include "cri-shim.namespaces" (list $ $isOn $enforcing) }}
{{- if eq $by "pattern" }}
{{- $namespaces = include "cri-shim.namespaces" (list $ (and $isOn (not (empty $policy.enforced))) list) }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "cri-shim.metadata" (list $ (printf "-door-by-%s" $by)) | nindent 2 }}
spec:
  policyName: {{ printf "%s-door" $.Release.Name | quote }}
  validationActions: [Deny]
  matchResources:
    {{ $namespaces }}
  paramRef:
    parameterNotFoundAction: Allow
    selector:
      matchExpressions:
        {{- if or (eq $by "pattern") $policy.readsLabels }}
        - {key: {{ $verified }}, operator: NotIn, values: [{{ quote $policy.digest }}]}
        {{- else }}
        # This release's nodes read no labels, so the digest proves nothing. All Nodes are judged.
        - {key: {{ $verified }}, operator: NotIn, values: [any]}
        {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "cri-shim.metadata" (list $ (printf "-node-name-by-%s" $by)) | nindent 2 }}
spec:
  policyName: {{ printf "%s-node-name" $.Release.Name | quote }}
  validationActions: [Deny]
  matchResources:
    {{ $namespaces }}
  paramRef:
    name: {{ printf "%s-memory" $.Release.Name | quote }}
    parameterNotFoundAction: Allow
{{- end }}
{{- end }}
