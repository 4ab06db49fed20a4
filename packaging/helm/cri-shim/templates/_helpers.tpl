{{- define "cri-shim.selector" -}}
app.kubernetes.io/name: cri-shim
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "cri-shim.controllerSelector" -}}
app.kubernetes.io/name: cri-shim-controller
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* It takes the chart's context and what follows the release's name. */}}
{{- define "cri-shim.metadata" -}}
{{- $ := first . -}}
name: {{ printf "%s%s" $.Release.Name (last .) | quote }}
labels:
  {{- include "cri-shim.selector" $ | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/*
The shim stays on the nodes after `helm uninstall` alone. So does all that keeps their marks true and
new nodes served. The door does not, or `helm rollback` to a chart without it would leave it shut for good.
*/}}
{{- define "cri-shim.keptMetadata" -}}
{{ include "cri-shim.metadata" . }}
{{- if not (include "cri-shim.values" (first .) | fromJson).uninstall.enabled }}
annotations:
  helm.sh/resource-policy: keep
{{- end }}
{{- end }}

{{/*
What the chart's pods read, as JSON. Every key has a default here too, since a value may be set to
null, and `--reuse-values` leaves out the keys that an earlier chart did not have.
*/}}
{{- define "cri-shim.values" -}}
{{- $all := .Values.AsMap }}
{{- $repository := dig "image" "repository" "cri-shim" $all }}
{{- $digest := dig "image" "digest" "" $all }}
{{- $tag := dig "image" "tag" "" $all | default .Chart.AppVersion }}
{{- toJson (dict
  "imageReference" (ternary (printf "%s:%s" $repository $tag) (printf "%s@%s" $repository $digest) (empty $digest))
  "mode" (dig "mode" "audit" $all | default "off")
  "config" (.Values.config | default dict)
  "pools" (.Values.pools | default list)
  "wrapper" (dig "wrapper" true $all)
  "apiAccess" (dig "apiAccess" true $all)
  "door" (dict
    "enabled" (dig "door" "enabled" true $all)
    "taintEffect" (dig "door" "taintEffect" "PreferNoSchedule" $all)
    "checkManifests" (dig "door" "checkManifests" true $all))
  "rollout" (dict
    "canarySeconds" (dig "rollout" "canarySeconds" 30 $all)
    "batch" (dig "rollout" "batch" "10%" $all)
    "timeoutSeconds" (dig "rollout" "timeoutSeconds" 600 $all)
    "faultyNodes" (dig "rollout" "faultyNodes" list $all))
  "takeOverFrom" (.Values.takeOverFrom | default list)
  "uninstall" (dict
    "enabled" (dig "uninstall" "enabled" false $all)
    "force" (dig "uninstall" "force" false $all))
  "metrics" (dict
    "enabled" (or (dig "metrics" "enabled" false $all) (dig "metrics" "podMonitor" false $all))
    "port" (dig "metrics" "port" 9746 $all)
    "podMonitor" (dig "metrics" "podMonitor" false $all))
  "nodeSelector" (.Values.nodeSelector | default dict)
) }}
{{- end }}

{{/* It fails on what the schema cannot express, and every node would reject. */}}
{{- define "cri-shim.check" -}}
{{- $values := include "cri-shim.values" . | fromJson }}
{{- $common := $values.config.userns | default dict }}
{{- range prepend $values.pools (dict "config" dict) }}
{{- $userns := mergeOverwrite (deepCopy $common) ((.config | default dict).userns | default dict) }}
{{- if and $userns.namespace_labels (not $values.apiAccess) (not (or ($values.config.pods | default dict).kubeconfig ((.config | default dict).pods | default dict).kubeconfig)) }}
{{- fail "config.userns.namespace_labels needs apiAccess, or config.pods.kubeconfig" }}
{{- end }}
{{- range $config := list $values.config (.config | default dict) }}
{{- range regexFindAll "[0-9]+-[0-9]+" (($config.cpu | default dict).reserved | default "") -1 }}
{{- if gt (splitList "-" . | first | atoi) (splitList "-" . | last | atoi) }}
{{- fail (printf "config.cpu.reserved has the range %s; write the lower CPU first" .) }}
{{- end }}
{{- end }}
{{- end }}
{{- range $listed := $userns.privileged_namespaces }}
{{- range append ($userns.exempt_namespaces | default list) $.Release.Namespace }}
{{- if regexMatch (printf "^%s$" (replace "*" ".*" . | replace "?" ".")) (replace "*" (repeat 64 "*") $listed) }}
{{- fail (printf "config.userns.privileged_namespaces has %s, which is exempt, so its privileged pods would be root on the node" $listed) }}
{{- end }}
{{- end }}
{{- end }}
{{- if contains ":" ($userns.pool | default "") }}
{{- $first := splitList ":" $userns.pool | first | atoi }}
{{- $count := splitList ":" $userns.pool | last | atoi }}
{{- $ids := $userns.ids_per_pod | default 65536 | int }}
{{- if $userns.privileged_namespaces }}
{{- $ids = max $ids ($userns.privileged_ids_per_pod | default 262144) }}
{{- end }}
{{- if or (lt $first 65536) (lt $count $ids) (gt (add $first $count) 4294967295) }}
{{- fail (printf "config.userns.pool is %s; it must begin at 65536 or later, hold at least %d ids and end below 4294967295, or be auto" $userns.pool $ids) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "cri-shim.podMetadata" -}}
{{- $ := first . -}}
labels: {{ merge (include (last .) $ | fromYaml) ($.Values.podLabels | default dict) | toJson }}
annotations: {{ $.Values.podAnnotations | default dict | toJson }}
{{- end }}

{{- define "cri-shim.podSpec" -}}
automountServiceAccountToken: false
priorityClassName: {{ .Values.priorityClassName | default "" | quote }}
imagePullSecrets: {{ .Values.imagePullSecrets | default list | toJson }}
terminationGracePeriodSeconds: 5
{{- end }}

{{- define "cri-shim.image" -}}
image: {{ (include "cri-shim.values" . | fromJson).imageReference | quote }}
imagePullPolicy: {{ dig "image" "pullPolicy" "IfNotPresent" .Values.AsMap }}
{{- end }}

{{- define "cri-shim.env" -}}
- name: POD_NAMESPACE
  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
{{- with dig "apiServer" "host" "" .Values.AsMap }}
- name: KUBERNETES_SERVICE_HOST
  value: {{ quote . }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ dig "apiServer" "port" 443 $.Values.AsMap | quote }}
{{- end }}
{{- end }}

{{- define "cri-shim.token" -}}
- name: token
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt}
      - downwardAPI:
          items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
{{- end }}

{{- define "cri-shim.ownTolerations" -}}
- {key: cri-shim/not-ready, operator: Exists}
- {key: startup-taint.cluster-autoscaler.kubernetes.io/cri-shim, operator: Exists}
- {key: cri-shim/closed, operator: Exists}
{{- end }}
