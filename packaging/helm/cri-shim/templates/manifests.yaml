{{- if include "cri-shim.hasAdmission" . }}
{{- $values := include "cri-shim.values" . | fromJson }}
{{- /* A pod is denied only if no pool would take it. */}}
{{- $provisioners := list "/opt/local-path-provisioner" "/var/local-path-provisioner" "/var/lib/rancher/k3s/storage" "/var/snap/microk8s/common/default-storage" }}
{{- $common := $values.config.userns | default dict }}
{{- $globs := list }}
{{- range $provisioners }}
{{- $globs = append $globs (printf "%s/*" .) }}
{{- end }}
{{- $globs = dig "host_paths" $globs $common }}
{{- $ids := $common.ids_per_pod | default 65536 | int }}
{{- $hostNetwork := ($values.config.runtime | default dict).user_namespaces_host_network }}
{{- $listed := $common.privileged_namespaces | default list }}
{{- $listedIds := $common.privileged_ids_per_pod | default 262144 | int }}
{{- range $values.pools }}
{{- $config := .config | default dict }}
{{- $userns := $config.userns | default dict }}
{{- $globs = concat $globs ($userns.host_paths | default list) }}
{{- $ids = max $ids ($userns.ids_per_pod | default 0) }}
{{- $listed = concat $listed ($userns.privileged_namespaces | default list) }}
{{- $listedIds = max $listedIds ($userns.privileged_ids_per_pod | default 0) }}
{{- $hostNetwork = or $hostNetwork ($config.runtime | default dict).user_namespaces_host_network }}
{{- end }}
{{- $paths := list }}
{{- range uniq $globs }}
{{- $glob := regexReplaceAll `\[!?\]?[^\]]*\]` (clean .) "?" }}
{{- $paths = append $paths (regexQuoteMeta $glob | replace `/\*\*/` "/(.+/)?" | replace `\*\*` ".*" | replace `\*` "[^/]*" | replace `\?` "[^/]") }}
{{- end }}
{{- range $suffix := list "-manifests" "-warnings" }}
{{- $denies := eq $suffix "-manifests" }}
---
# The rules of the crate `agent`, as far as a manifest shows them. The cluster tier holds both to the same answers.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "cri-shim.metadata" (list $ $suffix) | nindent 2 }}
spec:
  # The node refuses such a pod in any case.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
      {{- if not $denies }}
      # A workload is never denied, so that it can still be scaled down or repaired.
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [replicationcontrollers]}
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, replicasets, statefulsets, daemonsets]}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
      {{- end }}
  variables:
    {{- include "cri-shim.coverage" $ | nindent 4 }}
    - name: isSpared
      {{- if $denies }}
      expression: "!variables.isEnforced"
      {{- else }}
      expression: "!variables.isCovered || variables.isEnforced && request.kind.kind == 'Pod'"
      {{- end }}
    - name: pod
      expression: >-
        request.kind.kind == 'Pod' ? dyn(object) :
        request.kind.kind == 'CronJob' ? dyn(object).spec.jobTemplate.spec.template : dyn(object).spec.template
    # When a container is added to a running pod, only that container is judged.
    - name: isNew
      expression: request.kind.kind != 'Pod' || request.operation == 'CREATE'
    - name: containers
      expression: >-
        variables.isNew ? variables.pod.spec.?initContainers.orValue([]) + variables.pod.spec.containers :
        variables.pod.spec.?ephemeralContainers.orValue([]).filter(c,
        !dyn(oldObject).spec.?ephemeralContainers.orValue([]).exists(old, old.name == c.name))
    - name: mayBePrivileged
      expression: {{ include "cri-shim.matches" $listed | quote }}
    - name: ids
      expression: "variables.mayBePrivileged ? {{ max $ids $listedIds }} : {{ $ids }}"
    # With hostUsers: false, the kubelet sizes the range.
    - name: hasShimsRange
      expression: variables.pod.spec.?hostUsers.orValue(true) == true
    - name: sharesWithNode
      expression: >-
        (variables.pod.spec.?hostPID.orValue(false) == true ? ['hostPID'] : []) +
        (variables.pod.spec.?hostIPC.orValue(false) == true ? ['hostIPC'] : [])
        {{- if not $hostNetwork }} +
        (variables.pod.spec.?hostNetwork.orValue(false) == true ? ['hostNetwork'] : [])
        {{- end }}
    - name: privileged
      expression: variables.containers.filter(c, c.?securityContext.?privileged.orValue(false) == true)
    - name: nodesCgroups
      expression: >-
        variables.pod.spec.?volumes.orValue([]).filter(v, has(v.hostPath) && v.hostPath.path.matches('^/sys(/fs(/cgroup(/.*)?)?)?/?$'))
    # What a container cannot have together with privileged. For /sys/fs/cgroup in its usual place, it gets its own.
    - name: beyondThePod
      expression: >-
        (variables.pod.spec.?hostNetwork.orValue(false) == true ? ['hostNetwork'] : []) +
        (variables.privileged.exists(c, c.?volumeMounts.orValue([]).exists(m,
        m.?mountPropagation.orValue('None') == 'Bidirectional' && !m.mountPath.matches('^/sys/fs/cgroup/?$'))) ? ['a Bidirectional mount'] : []) +
        (variables.nodesCgroups.exists(v, variables.privileged.exists(c, c.?volumeMounts.orValue([]).exists(m,
        m.name == v.name && !has(m.subPath) && !has(m.subPathExpr) &&
        !(v.hostPath.path.matches('^/sys/fs/cgroup/?$') && m.mountPath.matches('^/sys/fs/cgroup/?$'))))) ? ['the cgroups of the node'] : [])
    - name: contexts
      expression: >-
        (variables.containers + [variables.pod.spec]).filter(c, has(c.securityContext)).map(c, c.securityContext)
    - name: highIds
      expression: >-
        (variables.contexts.map(c, c.?runAsUser.orValue(0)) + variables.contexts.map(c, c.?runAsGroup.orValue(0)) +
        variables.contexts.map(c, c.?fsGroup.orValue(0)) +
        variables.pod.spec.?securityContext.?supplementalGroups.orValue([])).filter(id, id >= variables.ids)
    - name: allowedPaths
      expression: >-
        {{ printf "^(%s)" (join "|" $paths | default "none") | toJson }}.replace('\\{namespace\\}', request.namespace)
    # The hostPath volumes outside host_paths. Only the node can resolve a path with `//` or `/./`.
    - name: hostPaths
      expression: >-
        variables.pod.spec.?volumes.orValue([]).filter(v, has(v.hostPath) &&
        !v.hostPath.path.matches('//|/[.](/|$)') && !v.hostPath.path.matches(variables.allowedPaths + '/?$'))
    - name: writable
      expression: >-
        variables.hostPaths.filter(v, variables.containers.exists(c, c.?volumeMounts.orValue([]).exists(m,
        m.name == v.name && !has(m.subPathExpr) &&
        !(variables.mayBePrivileged && c.?securityContext.?privileged.orValue(false) == true && !has(m.subPath) &&
        v.hostPath.path.matches('^/sys/fs/cgroup/?$') && m.mountPath.matches('^/sys/fs/cgroup/?$')) &&
        !(has(m.subPath) && (v.hostPath.path + '/' + m.subPath).replace('//', '/').matches(variables.allowedPaths + '(/.*)?$')) &&
        (m.?readOnly.orValue(false) == false || m.?mountPropagation.orValue('None') != 'None'))))
    - name: ofOthers
      expression: >-
        variables.hostPaths.filter(v, (v.hostPath.path.matches('/kubelet/pods(/|$)') ||
        {{ toJson $provisioners }}.exists(dir, (dir + '/').startsWith((v.hostPath.path + '/').replace('//', '/')))) &&
        variables.containers.exists(c, c.?volumeMounts.orValue([]).exists(m,
        m.name == v.name && !has(m.subPath) && !has(m.subPathExpr))))
    - name: why
      expression: >-
        'cri-shim: pods of ' + request.namespace + (variables.isEnforced ? ' are' : ' will be') +
        ' isolated in a user namespace, so '
  validations:
    - expression: variables.isSpared || !variables.isNew || size(variables.sharesWithNode) == 0
      messageExpression: variables.why + 'this one cannot have ' + variables.sharesWithNode[0] + '; remove that field'
    - expression: variables.isSpared || variables.mayBePrivileged || size(variables.privileged) == 0
      messageExpression: >-
        variables.why + 'the container ' + string(variables.privileged[0].name) +
        ' cannot be privileged; add only the capabilities that it needs, or ask an operator to add the namespace to privileged_namespaces'
    - expression: variables.isSpared || !variables.mayBePrivileged || size(variables.privileged) == 0 || size(variables.beyondThePod) == 0
      messageExpression: >-
        variables.why + 'a container is privileged in the pod only, and cannot have ' + variables.beyondThePod[0] + '; remove that'
    {{- if not $denies }}
    - expression: "!variables.isCovered || !variables.mayBePrivileged || size(variables.privileged) == 0"
      messageExpression: >-
        variables.why + 'the container ' + string(variables.privileged[0].name) + ' is privileged in the pod only'
    {{- end }}
    - expression: variables.isSpared || !variables.hasShimsRange || size(variables.highIds) == 0
      messageExpression: >-
        variables.why + 'this one cannot use the user or group ' + string(variables.highIds[0]) +
        '; choose one below ' + string(variables.ids) + ', or ask an operator to raise ' +
        (variables.mayBePrivileged ? 'privileged_ids_per_pod' : 'ids_per_pod')
    - expression: variables.isSpared || size(variables.writable) == 0
      messageExpression: >-
        variables.why + 'this one cannot write to the hostPath ' + string(variables.writable[0].hostPath.path) +
        '; use a claim or an emptyDir, mount it readOnly without mountPropagation, or ask an operator to add it to host_paths'
    - expression: variables.isSpared || size(variables.ofOthers) == 0
      messageExpression: >-
        variables.why + 'this one cannot mount the hostPath ' + string(variables.ofOthers[0].hostPath.path) +
        ', which holds the volumes of other pods; use a claim or a narrower path'
    - expression: >-
        variables.isSpared || !variables.isNew || variables.pod.?metadata.?annotations[?'cri-shim/userns'].orValue('auto') == 'auto'
      messageExpression: variables.why + 'the annotation cri-shim/userns cannot take this one out; remove it'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "cri-shim.metadata" (list $ $suffix) | nindent 2 }}
spec:
  policyName: {{ printf "%s%s" $.Release.Name $suffix | quote }}
  validationActions: [{{ ternary "Deny" "Warn" $denies }}]
  matchResources:
    {{ include "cri-shim.namespaces" (list $ $values.door.checkManifests list) }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "cri-shim.keptMetadata" (list . "-label") | nindent 2 }}
spec:
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: cri-shim/userns, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [namespaces]}
  variables:
    - name: value
      expression: object.metadata.?labels[?'cri-shim/userns'].orValue('audit')
  validations:
    - expression: >-
        variables.value in ['enforce', 'audit'] ||
        oldObject != null && oldObject.metadata.?labels[?'cri-shim/userns'].orValue('audit') == variables.value
      messageExpression: >-
        'cri-shim: the label cri-shim/userns is "' + string(variables.value) + '"; it must be enforce or audit'
---
{{ include "cri-shim.binding" (list . "-label") }}
{{- end }}
