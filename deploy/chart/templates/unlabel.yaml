{{- define "nearfit.hook" -}}
name: {{ include "nearfit.name" (first .) }}-unlabel
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end -}}

{{- /* Not the plugin's own job: it cannot tell an uninstall from an upgrade, in which pods need the labels. */}}
{{- if and .Values.unlabelOnUninstall (or (include "nearfit.writesNodes" .) (include "nearfit.writesNodeStatus" .)) }}
{{- $name := print (include "nearfit.name" .) "-unlabel" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "nearfit.hook" (list . 0) | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nearfit.hook" (list . 0) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "nearfit.hook" (list . 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "nearfit.hook" (list . 2) | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  activeDeadlineSeconds: 240
  backoffLimit: 2
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      nodeSelector: {{ pick (.Values.nodeSelector | default dict) "kubernetes.io/os" "kubernetes.io/arch" | toJson }}
      {{- pick .Values "imagePullSecrets" "tolerations" | toYaml | nindent 6 }}
      containers:
        - name: unlabel
          {{- include "nearfit.image" . | nindent 10 }}
          args: [unlabel]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          {{- include "nearfit.asNobody" . | nindent 10 }}
{{- end }}
