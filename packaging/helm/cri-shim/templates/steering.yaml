{{- $version := "" }}
{{- range list "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
{{- $version = . }}
{{- end }}
{{- end }}
{{- if $version }}
# It keeps the scheduler from choosing a closed node even when the others are full, so that an
# autoscaler sees the pod. It asks for no label, since autoscalers launch no node for one that they do not know.
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  {{- include "cri-shim.metadata" (list . "-steering") | nindent 2 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: is-for-the-scheduler
      expression: object.spec.?nodeName.orValue('') == ''
  variables:
    {{- include "cri-shim.coverage" . | nindent 4 }}
    - name: open
      expression: >-
        {'key': dyn('cri-shim/closed'), 'operator': dyn('NotIn'),
        'values': dyn(variables.labelEnforces ? ['all'] : ['all', 'patterns'])}
    - name: terms
      expression: >-
        dyn(object).spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([])
  mutations:
    # An empty term matches no node, and must stay so.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.isEnforced ? [] :
          (has(object.spec.affinity) ? [] : [JSONPatch{op: 'add', path: '/spec/affinity', value: {}}]) +
          (object.spec.?affinity.?nodeAffinity.hasValue() ? [] : [JSONPatch{op: 'add', path: '/spec/affinity/nodeAffinity', value: {}}]) +
          [JSONPatch{op: 'add', path: '/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution', value: {
            'nodeSelectorTerms': size(variables.terms) == 0 ? dyn([{'matchExpressions': [variables.open]}]) :
            dyn(variables.terms.map(term, !has(term.matchExpressions) && !has(term.matchFields) ? dyn(term) : dyn({
              'matchExpressions': dyn(term.?matchExpressions.orValue([]) + [variables.open]),
              'matchFields': dyn(term.?matchFields.orValue([]))})))}}]
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- include "cri-shim.metadata" (list . "-steering") | nindent 2 }}
spec:
  policyName: {{ printf "%s-steering" .Release.Name | quote }}
  matchResources:
    {{ include "cri-shim.namespaces" (list . (include "cri-shim.values" . | fromJson).door.enabled list) }}
{{- end }}
