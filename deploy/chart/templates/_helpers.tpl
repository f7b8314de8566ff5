{{- define "nearfit.name" -}}
{{- contains "nearfit" .Release.Name | ternary .Release.Name (print .Release.Name "-nearfit") | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "nearfit.selector" -}}
app.kubernetes.io/name: nearfit
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: {{ .Values.mode }}
{{- end -}}

{{- define "nearfit.labels" -}}
{{ include "nearfit.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end -}}

{{- define "nearfit.image" -}}
{{- $image := .Values.image -}}
{{- $tag := kindIs "float64" $image.tag | ternary (int64 $image.tag) $image.tag | default .Chart.AppVersion | toString -}}
{{- $version := $image.digest | empty | ternary (print ":" $tag) (print "@" $image.digest) -}}
image: {{ print $image.repository $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end -}}

{{/* A setting as its variable spells it. */}}
{{- define "nearfit.text" -}}
{{- if kindIs "map" . -}}
  {{- $pairs := list -}}
  {{- range $key, $value := . }}{{ $pairs = append $pairs (printf "%s=%v" $key $value) }}{{ end -}}
  {{- join "," $pairs -}}
{{- else if kindIs "slice" . -}}
  {{- join "," . -}}
{{- else if not (kindIs "invalid" .) -}}
  {{- toString . -}}
{{- end -}}
{{- end -}}

{{/* Given a setting and its default: "true", or nothing if it is off. */}}
{{- define "nearfit.isOn" -}}
{{- $word := include "nearfit.text" (first .) | trim | lower | default (last .) -}}
{{- if not (has $word (list "none" "off" "false" "no" "0" "0s")) }}true{{ end -}}
{{- end -}}

{{/*
Given the root and an empty dict, it fills the dict with the settings of each DaemonSet: `config` under "", and each
entry of `nodeConfigs` under its name. An entry replaces a setting whole, which Sprig's merges do not do for a map.
*/}}
{{- define "nearfit.collectConfigs" -}}
{{- $values := (first .).Values -}}
{{- $configs := last . -}}
{{- range $name, $entry := set ($values.nodeConfigs | default dict | deepCopy) "" dict -}}
  {{- if kindIs "map" $entry -}}
    {{- $config := $values.config | default dict | deepCopy -}}
    {{- range $key, $value := $entry }}{{ $_ := set $config $key $value }}{{ end -}}
    {{- $_ := set $configs $name $config -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Given the root and a name in `nodeConfigs`, or "". */}}
{{- define "nearfit.daemonSetName" -}}
{{- include "nearfit.name" (first .) }}{{ with last . }}-config-{{ . }}{{ end -}}
{{- end -}}

{{/* Given the mode and one DaemonSet's settings: a word for each use that it makes of the API server. */}}
{{- define "nearfit.apiUses" -}}
{{- $config := last . -}}
{{- if not (include "nearfit.isOn" (list (index $config "api-server") "auto")) -}}
{{- else if eq (first .) "node" -}}
  pods
  {{- if or (include "nearfit.isOn" (list (index $config "node-labels") "true")) (include "nearfit.isOn" (list (index $config "publish-books") "true")) }} nodes{{ end -}}
  {{- if or (include "nearfit.isOn" (list (index $config "evict-overruns") "false")) (include "nearfit.isOn" (list (index $config "placement-timeout") "none")) }} evictions{{ end -}}
  {{- if contains "device-plugin" (include "nearfit.text" $config.apis | lower | default "device-plugin") }} devices
    {{- if include "nearfit.isOn" (list (index $config "node-status") "true") }} status{{ end -}}
  {{- end -}}
{{- else if include "nearfit.text" (index $config "pod-labels") -}}
  pods
{{- end -}}
{{- end -}}

{{/* Given the root and one of those words: "true" if any DaemonSet makes that use. They share a service account. */}}
{{- define "nearfit.anyUses" -}}
{{- $configs := dict -}}
{{- include "nearfit.collectConfigs" (list (first .) $configs) -}}
{{- $uses := list -}}
{{- range $configs }}{{ $uses = concat $uses (include "nearfit.apiUses" (list (first $).Values.mode .) | splitList " ") }}{{ end -}}
{{- if has (last .) $uses }}true{{ end -}}
{{- end -}}

{{- define "nearfit.usesApi" }}{{ include "nearfit.anyUses" (list . "pods") }}{{ end -}}
{{- define "nearfit.writesNodes" }}{{ include "nearfit.anyUses" (list . "nodes") }}{{ end -}}
{{- define "nearfit.servesDevicePlugin" }}{{ include "nearfit.anyUses" (list . "devices") }}{{ end -}}
{{- define "nearfit.writesNodeStatus" }}{{ include "nearfit.anyUses" (list . "status") }}{{ end -}}

{{/* With hostNetwork the second pod could never be scheduled, because the first has the port. */}}
{{- define "nearfit.surges" -}}
{{- if and (regexMatch "^[1-9]" (toString .Values.maxSurge)) (eq .Values.mode "node") (not .Values.hostNetwork) }}true{{ end -}}
{{- end -}}

{{/* Variables and not flags, so that `kubectl exec ... nearfit` has the same settings. */}}
{{- define "nearfit.env" -}}
{{- range $key, $value := . }}
- name: NEARFIT_{{ $key | upper | replace "-" "_" }}
  value: {{ include "nearfit.text" $value | replace "$" "$$" | quote }}
{{- end }}
{{- end -}}

{{/* These two are given the root, and a component other than the DaemonSet. */}}
{{- define "nearfit.selectorOf" -}}
{{- merge (dict "app.kubernetes.io/component" (last .)) (include "nearfit.selector" (first .) | fromYaml) | toJson -}}
{{- end -}}

{{- define "nearfit.metadataOf" -}}
name: {{ include "nearfit.name" (first .) }}-{{ last . }}
labels: {{ merge (include "nearfit.selectorOf" . | fromJson) (include "nearfit.labels" (first .) | fromYaml) | toJson }}
{{- end -}}

{{/* Given "true" for a pod that may start on standby. */}}
{{- define "nearfit.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 90
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 10
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  {{- if . }}
  periodSeconds: 2
  # This is long enough for the previous node's pod to turn unready, if it failed after it took over.
  successThreshold: 10
  {{- else }}
  periodSeconds: 5
  {{- end }}
  timeoutSeconds: 5
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{/* An unprivileged one with its probes on 9480, given the root, its command, its settings and its resources. */}}
{{- define "nearfit.container" -}}
- name: nearfit
  {{- include "nearfit.image" (first .) | nindent 2 }}
  args: [{{ index . 1 }}]
  env:
    {{- include "nearfit.env" (index . 2) | trim | nindent 4 }}
  ports:
    - {name: metrics, containerPort: 9480}
  {{- include "nearfit.probes" "" | nindent 2 }}
  resources: {{ last . | toJson }}
  {{- include "nearfit.asNobody" (first .) | nindent 2 }}
{{- end -}}

{{- define "nearfit.asNobody" -}}
securityContext:
  {{- /* OpenShift's default constraint chooses the user, and refuses any other. */}}
  {{- if not (.Values.openshift).scc }}
  runAsUser: 65534
  {{- end }}
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  {{- include "nearfit.lockedDown" . | nindent 2 }}
{{- end -}}

{{- define "nearfit.lockedDown" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end -}}
