{{- $name := include "nearfit.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
{{- if include "nearfit.usesApi" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- if eq .Values.mode "node" }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if include "nearfit.servesDevicePlugin" . }}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  {{- end }}
  {{- if include "nearfit.writesNodes" . }}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  {{- else if include "nearfit.servesDevicePlugin" . }}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- end }}
  {{- if include "nearfit.writesNodeStatus" . }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
  {{- if include "nearfit.anyUses" (list . "evictions") }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- if include "nearfit.surges" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-standby
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-standby
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-standby}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- end }}
{{- with (.Values.openshift).scc }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-scc
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "nearfit.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{{ quote . }}], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-scc
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "nearfit.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-scc}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
