{{- if include "cri-shim.hasAdmission" . }}
{{- $values := include "cri-shim.values" . | fromJson }}
{{- $account := printf "system:serviceaccount:%s:%s" .Release.Namespace .Release.Name }}
{{- $managers := list "cri-shim/owner" "cri-shim/mode" "cri-shim.node-restriction.kubernetes.io/verified"
  "cri-shim/report" "cri-shim/enforced-namespaces" "cri-shim/exempt-namespaces" "cri-shim/reads-labels" }}
{{- $controllers := list "cri-shim/turn" "cri-shim/closed" }}
# RBAC cannot say "only its own node", nor "only these keys".
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "cri-shim.keptMetadata" (list . "") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: is-the-charts
      expression: request.userInfo.username in {{ list $account (printf "%s-controller" $account) | toJson }}
  variables:
    {{- include "cri-shim.changedKeys" . | trim | nindent 4 }}
    - name: isManager
      expression: request.userInfo.username == {{ quote $account }}
    - name: addedTaints
      expression: object.spec.?taints.orValue([]).filter(taint, !(taint in oldObject.spec.?taints.orValue([])))
    - name: removedTaints
      expression: oldObject.spec.?taints.orValue([]).filter(taint, !(taint in object.spec.?taints.orValue([])))
  validations:
    - expression: >-
        !variables.isManager ||
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: cri-shim's manager may change only the node that it runs on
    - expression: >-
        variables.set.all(key, key in (variables.isManager ? {{ toJson $managers }} : {{ toJson $controllers }})) &&
        variables.removed.all(key, key in {{ concat $managers $controllers | toJson }})
      message: cri-shim's pods may change only their own labels and annotations
    - expression: >-
        variables.addedTaints.all(taint, !variables.isManager && taint.key == 'cri-shim/closed' && taint.effect != 'NoExecute') &&
        variables.removedTaints.all(taint, taint.key in (variables.isManager ?
        ['cri-shim/not-ready', 'startup-taint.cluster-autoscaler.kubernetes.io/cri-shim'] : ['cri-shim/closed']))
      message: cri-shim's pods may change only their own taints
    - expression: >-
        {{- range list "metadata.?ownerReferences" "metadata.?finalizers" "spec.?podCIDR" "spec.?podCIDRs" "spec.?providerID" "spec.?externalID" "spec.?configSource" }}
        object.{{ . }} == oldObject.{{ . }} &&
        {{- end }}
        object.spec.?unschedulable == oldObject.spec.?unschedulable
      message: cri-shim's pods may change nothing of a node but their own marks
---
{{ include "cri-shim.binding" (list . "") }}
---
# NodeRestriction guards only one of the marks, and is not on in every cluster.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "cri-shim.keptMetadata" (list . "-kubelets") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: is-a-kubelet
      expression: request.userInfo.username.startsWith('system:node:')
  variables:
    {{- include "cri-shim.changedKeys" . | trim | nindent 4 }}
  validations:
    # A pool may register with the mode's label, so that an autoscaler knows it. The door does not go by it.
    - expression: >-
        (variables.set + variables.removed).all(key, !(key in {{ concat $managers $controllers | toJson }}) ||
        oldObject == null && key == 'cri-shim/mode')
      message: a kubelet may not change cri-shim's marks on its node
---
{{ include "cri-shim.binding" (list . "-kubelets") }}
---
# Some tenants may write their pods' status, as for readiness gates.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "cri-shim.keptMetadata" (list . "-condition") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
    - name: is-no-kubelet
      expression: "!request.userInfo.username.startsWith('system:node:')"
  validations:
    - expression: >-
        object.?status.?conditions.orValue([]).filter(c, c.type == 'cri-shim/Isolated') ==
        oldObject.?status.?conditions.orValue([]).filter(c, c.type == 'cri-shim/Isolated') ||
        authorizer.group('').resource('nodes').subresource('status').check('patch').allowed()
      message: only the pod's node may set the condition cri-shim/Isolated
---
{{ include "cri-shim.binding" (list . "-condition") }}
{{- end }}
