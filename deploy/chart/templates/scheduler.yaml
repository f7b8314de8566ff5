{{- /* What `nearfit scheduler --print-config` prints. */}}
{{- define "nearfit.kubeScheduler" -}}
{{- $names := include "nearfit.text" (index .config "scheduler-name") | default "nearfit" | nospace | splitList "," | compact | uniq -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: true, resourceName: {{ first $names | quote }}}
percentageOfNodesToScore: 100
podMaxBackoffSeconds: 4
profiles:
{{- range $names }}
  - schedulerName: {{ . | quote }}
    plugins: {score: {disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}]}}
    pluginConfig:
      - name: NodeResourcesFit
        args: {ignoredResources: [nearfit.io/gpu-memory-gib, nearfit.io/gpu-percent, nearfit.io/gpu-count, nvidia.com/gpu]}
{{- end }}
extenders:
  - urlPrefix: http://127.0.0.1:9481
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    weight: 1
    nodeCacheCapable: true
    httpTimeout: 150s
{{- end -}}

{{- /* Given the root and the pods' selector. */}}
{{- define "nearfit.schedulerPod" -}}
{{- $values := (first .).Values -}}
serviceAccountName: {{ include "nearfit.name" (first .) }}-scheduler
enableServiceLinks: false
{{ merge (pick $values.scheduler "priorityClassName" "nodeSelector" "tolerations") (pick $values "imagePullSecrets") | toYaml }}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm: {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {{ last . }}}}
{{- end -}}

{{- if .Values.scheduler.enabled }}
{{- $values := .Values.scheduler }}
{{- $config := merge (dict "probe-address" ":9480" "lease-namespace" .Release.Namespace) ($values.config | default dict) }}
{{- $selector := include "nearfit.selectorOf" (list . "scheduler") -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "nearfit.metadataOf" (list . "scheduler") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels: {{ $selector }}
  template:
    metadata:
      labels: {{ $selector }}
      annotations:
        # In the pod itself, so that a change rolls out, and rolls back, with it.
        config.nearfit.io/kube-scheduler: {{ include "nearfit.kubeScheduler" (dict "config" $config) | fromYaml | toJson | quote }}
    spec:
      {{- include "nearfit.schedulerPod" (list . $selector) | nindent 6 }}
      containers:
        {{- include "nearfit.container" (list . "scheduler" $config $values.resources) | nindent 8 }}
        - name: kube-scheduler
          image: {{ required "Set scheduler.kubeSchedulerImage to the kube-scheduler of your cluster's version." $values.kubeSchedulerImage | quote }}
          command:
            - kube-scheduler
            - --config=/etc/nearfit/config.json
            - --leader-elect-resource-namespace={{ .Release.Namespace }}
            - --authentication-skip-lookup
          # If the extender beside it stays down, it must give up the lead.
          livenessProbe:
            httpGet: {path: /healthz, port: 9480}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ $values.kubeSchedulerResources | toJson }}
          {{- include "nearfit.asNobody" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/nearfit, readOnly: true}
      volumes:
        - name: config
          downwardAPI:
            items:
              - {path: config.json, fieldRef: {fieldPath: "metadata.annotations['config.nearfit.io/kube-scheduler']"}}
{{- if $values.planners }}
{{- $selector = include "nearfit.selectorOf" (list . "planner") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "nearfit.metadataOf" (list . "planner") | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ $values.planners }}
  selector:
    matchLabels: {{ $selector }}
  template:
    metadata:
      labels: {{ $selector }}
    spec:
      {{- include "nearfit.schedulerPod" (list . $selector) | nindent 6 }}
      containers:
        {{- include "nearfit.container" (list . "scheduler" (merge (dict "role" "planner") $config) $values.resources) | nindent 8 }}
{{- end }}
{{- end }}
