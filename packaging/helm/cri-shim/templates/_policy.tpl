{{/* The isolation policy, as the admission policies need it. */}}

{{- define "cri-shim.hasAdmission" -}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}true{{ end }}
{{- end }}

{{/* The release's own policy as JSON. A pool's counts only on its nodes. */}}
{{- define "cri-shim.policy" -}}
{{- $values := include "cri-shim.values" . | fromJson }}
{{- $userns := $values.config.userns | default dict }}
{{- $mode := dig "mode" $values.mode $userns | default "off" }}
{{- $patterns := concat ($userns.auto_namespaces | default list) ($userns.privileged_namespaces | default list) | default list }}
{{- $exempt := $userns.exempt_namespaces | default list }}
{{- if not (has .Release.Namespace $exempt) }}
{{- $exempt = append $exempt .Release.Namespace }}
{{- end }}
{{- $enforced := ternary $patterns list (eq $mode "enforce") }}
{{- $readsLabels := dig "namespace_labels" $values.apiAccess $userns }}
{{- $digest := printf "%s;%s;%t" (join "," $enforced) (join "," $exempt) $readsLabels | sha256sum | trunc 16 }}
{{- toJson (dict
  "isOn" (and (ne $mode "off") (ne $values.mode "off") (not $values.uninstall.enabled))
  "patterns" $patterns
  "enforced" $enforced
  "exempt" $exempt
  "readsLabels" $readsLabels
  "digest" $digest
) }}
{{- end }}

{{/* CEL: whether the request's namespace matches one of these patterns. */}}
{{- define "cri-shim.matches" -}}
{{- if . -}}
request.namespace.matches('^({{ join "|" . | replace "*" ".*" | replace "?" "." }})$')
{{- else -}}
false
{{- end }}
{{- end }}

{{/* CEL: whether the namespace's label enforces. A misspelt value does, as on the node. */}}
{{- define "cri-shim.labelEnforces" -}}
namespaceObject.metadata.?labels[?'cri-shim/userns'].orValue('audit') != 'audit'
{{- end }}

{{/* The variables that say how the policy covers the request's namespace. */}}
{{- define "cri-shim.coverage" -}}
{{- $policy := include "cri-shim.policy" . | fromJson -}}
- name: isExempt
  expression: {{ include "cri-shim.matches" $policy.exempt | quote }}
- name: labelEnforces
  expression: {{ include "cri-shim.labelEnforces" . | quote }}
- name: isEnforced
  expression: >-
    !variables.isExempt && (variables.labelEnforces || {{ include "cri-shim.matches" $policy.enforced }})
- name: isCovered
  expression: >-
    !variables.isExempt && (namespaceObject.metadata.?labels[?'cri-shim/userns'].hasValue() ||
    {{ include "cri-shim.matches" $policy.patterns }})
{{- end }}

{{/*
A binding's namespaceSelector. It takes the chart's context, whether the binding is on, and further
requirements. No expression runs for a namespace that is exempt by its name, so none can fail there.
*/}}
{{- define "cri-shim.namespaces" -}}
{{- $policy := include "cri-shim.policy" (first .) | fromJson }}
{{- $names := list }}
{{- range $policy.exempt }}
{{- if regexMatch "^[a-z0-9-]{1,63}$" . }}
{{- $names = append $names . }}
{{- end }}
{{- end }}
{{- $all := prepend (last .) (dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" $names) }}
{{- if not (and $policy.isOn (index . 1)) }}
{{- $all = list (dict "key" "kubernetes.io/metadata.name" "operator" "DoesNotExist") }}
{{- end -}}
namespaceSelector: {{ dict "matchExpressions" $all | toJson }}
{{- end }}

{{/* A binding that denies, for the kept policy of the same name. */}}
{{- define "cri-shim.binding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "cri-shim.keptMetadata" . | nindent 2 }}
spec:
  policyName: {{ printf "%s%s" (first .).Release.Name (last .) | quote }}
  validationActions: [Deny]
{{- end }}

{{/* The variables `set` and `removed`: the keys of the labels and annotations that a request changes. */}}
{{- define "cri-shim.changedKeys" -}}
{{- range $kind := list "labels" "annotations" }}
- name: {{ $kind }}
  expression: dyn(object.metadata.?{{ $kind }}.orValue({}))
- name: old_{{ $kind }}
  expression: "dyn(oldObject == null ? {} : oldObject.metadata.?{{ $kind }}.orValue({}))"
{{- end }}
- name: set
  expression: >-
    variables.labels.filter(key, !(key in variables.old_labels) || variables.old_labels[key] != variables.labels[key]) +
    variables.annotations.filter(key, !(key in variables.old_annotations) || variables.old_annotations[key] != variables.annotations[key])
- name: removed
  expression: >-
    variables.old_labels.filter(key, !(key in variables.labels)) +
    variables.old_annotations.filter(key, !(key in variables.annotations))
{{- end }}
