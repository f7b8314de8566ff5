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

{{- define "nearfit.usesApi" -}}
{{- $config := .Values.config | default dict -}}
{{- if or (eq .Values.mode "node") (include "nearfit.text" (index $config "pod-labels")) -}}
  {{- include "nearfit.isOn" (list (index $config "api-server") "auto") -}}
{{- end -}}
{{- end -}}

{{- define "nearfit.writesNodes" -}}
{{- if and (eq .Values.mode "node") (include "nearfit.usesApi" .) -}}
  {{- $config := .Values.config | default dict -}}
  {{- or (include "nearfit.isOn" (list (index $config "node-labels") "true")) (include "nearfit.isOn" (list (index $config "publish-books") "true")) -}}
{{- end -}}
{{- end -}}

{{- define "nearfit.servesDevicePlugin" -}}
{{- if and (eq .Values.mode "node") (contains "device-plugin" (include "nearfit.text" (.Values.config).apis | lower | default "device-plugin")) }}true{{ end -}}
{{- end -}}

{{- define "nearfit.writesNodeStatus" -}}
{{- if and (include "nearfit.servesDevicePlugin" .) (include "nearfit.usesApi" .) -}}
  {{- include "nearfit.isOn" (list (index (.Values.config | default dict) "node-status") "true") -}}
{{- end -}}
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
  periodSeconds: 5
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
  {{- include "nearfit.probes" . | nindent 2 }}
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
