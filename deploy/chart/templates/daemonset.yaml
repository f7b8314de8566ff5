{{- $configs := dict }}
{{- include "nearfit.collectConfigs" (list . $configs) }}
{{- range $configName, $config := $configs }}
{{- with $ }}
{{- $name := include "nearfit.daemonSetName" (list . $configName) }}
{{- $usesApi := include "nearfit.apiUses" (list .Values.mode $config) | empty | not }}
{{- $surges := include "nearfit.surges" . }}
{{- $node := eq .Values.mode "node" }}
{{- $privileged := or $node .Values.exporter.privileged }}
{{- $host := .Values.host }}
{{- $apis := include "nearfit.text" $config.apis | lower | default "device-plugin" }}
{{- $qrm := and $node (contains "qrm" $apis) }}
{{- if and $node (contains "device-plugin" $apis) (semverCompare "<1.31.0-0" .Capabilities.KubeVersion.Version) }}
  {{- fail "The device plugin supports Kubernetes 1.31 to 1.37. On this older cluster, use mode: exporter or config.apis: [qrm]." }}
{{- end }}
{{- $knobs := and $qrm .Values.qrmKnobs }}
{{- $annotations := .Values.podAnnotations | default dict | deepCopy }}
{{- /* In the pod itself, so that a change rolls out, and rolls back, with it. */}}
{{- if $knobs }}{{ $_ := set $annotations "knobs.nearfit.io/json" (toJson $knobs) }}{{ end }}
{{- range list "ignored-xids" "whole-gpus" }}
  {{- if eq (toJson (index $config .)) "[]" }}{{ $_ := set $config . "none" }}{{ end }}
{{- end }}

{{- /* A drain does not stop a DaemonSet, and a GPU cannot be reset while NVML is open. */}}
{{- $required := list (dict "key" "nearfit.io/paused" "operator" "DoesNotExist") }}
{{- $selector := include "nearfit.selector" . | fromYaml }}
{{- if $configName }}
  {{- $required = append $required (dict "key" "nearfit.io/config" "operator" "In" "values" (list $configName)) }}
  {{- /* The first DaemonSet's selector cannot change, so these pods need another component to stay out of it. */}}
  {{- $selector = merge (dict "app.kubernetes.io/component" (print .Values.mode "-config") "nearfit.io/config" $configName) $selector }}
{{- else if gt (len $configs) 1 }}
  {{- $required = append $required (dict "key" "nearfit.io/config" "operator" "NotIn" "values" (keys (omit $configs "") | sortAlpha)) }}
{{- end }}
{{- $affinity := .Values.affinity | default dict | deepCopy }}
{{- $terms := dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" (list (dict)) $affinity }}
{{- range $terms }}
  {{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $required) }}
{{- end }}
{{- $_ := mergeOverwrite $affinity (dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms))) }}

{{- /* The driver's memory cap needs the host's cgroups at their usual path. */}}
{{- $cgroups := ternary "/sys/fs/cgroup" "/host/cgroup" $node }}
{{- $settings := dict "metrics-address" (print ":" .Values.port) "cgroup-root" $cgroups "log-root" "/host/log" }}
{{- $mounts := list
  (dict "name" "cgroups" "from" $host.cgroupRoot "to" $cgroups "writable" $node)
  (dict "name" "pod-logs" "from" (print $host.logRoot "/pods") "to" "/host/log/pods")
  (dict "name" "container-logs" "from" (print $host.logRoot "/containers") "to" "/host/log/containers")
}}
{{- if $node }}
  {{- $_ := set $settings "kubelet-dir" "/host/kubelet" }}
  {{- $_ := set $settings "device-plugin-dir" "/host/device-plugins" }}
  {{- $_ := set $settings "cdi-dir" $host.cdiDir }}
  {{- $_ := set $settings "toolkit-cdi-dirs" $host.toolkitCdiDir }}
  {{- $mounts = concat $mounts (list
    (dict "name" "kubelet" "from" $host.kubeletDir "to" "/host/kubelet" "follow" true)
    (dict "name" "device-plugins" "from" $host.devicePluginDir "to" "/host/device-plugins" "writable" true)
    (dict "name" "state" "from" $host.stateDir "to" "/var/lib/nearfit" "writable" true "create" true)
    (dict "name" "cdi" "from" $host.cdiDir "to" $host.cdiDir "writable" true "create" true)
  ) }}
  {{- if ne $host.toolkitCdiDir $host.cdiDir }}
    {{- $mounts = append $mounts (dict "name" "toolkit-cdi" "from" $host.toolkitCdiDir "to" $host.toolkitCdiDir "create" true) }}
  {{- end }}
  {{- if $surges }}
    {{- $_ := set $settings "standby" true }}
    {{- if $usesApi }}{{ $_ := set $settings "daemon-set" (print .Release.Namespace "/" $name) }}{{ end }}
  {{- end }}
  {{- if $qrm }}
    {{- $_ := set $settings "qrm-socket-dir" "/host/qrm" }}
    {{- $_ := set $settings "katalyst-state" "none" }}
    {{- $mounts = append $mounts (dict "name" "qrm" "from" ($host.qrmSocketDir | default (print $host.kubeletDir "/plugins_registry")) "to" "/host/qrm" "writable" true "create" true) }}
    {{- with $host.katalystState }}
      {{- $_ := set $settings "katalyst-state" (print "/host/katalyst/" (base .)) }}
      {{- $mounts = append $mounts (dict "name" "katalyst" "from" (dir .) "to" "/host/katalyst" "create" true) }}
    {{- end }}
    {{- if $knobs }}{{ $_ := set $settings "qrm-knobs" "/etc/nearfit/knobs.json" }}{{ end }}
  {{- end }}
  {{- range $key := list "mps-pipe-dir" "mps-shm-dir" }}
    {{- $path := index $config $key }}
    {{- if and (include "nearfit.isOn" (list $path "none")) (ne (toString $path) (last $mounts).to) }}
      {{- $mounts = append $mounts (dict "name" $key "from" $path "to" $path "create" true) }}
    {{- end }}
  {{- end }}
{{- else }}
  {{- $mounts = append $mounts (dict "name" "pod-resources" "from" (print $host.kubeletDir "/pod-resources") "to" "/var/lib/kubelet/pod-resources") }}
  {{- /* A hold must outlast the pod. The directory is not the node plugin's, which has more privilege. */}}
  {{- $mounts = append $mounts (dict "name" "holds" "from" (print $host.stateDir "/exporter-holds") "to" "/var/lib/nearfit/holds" "writable" true "create" true) }}
{{- end }}
{{- if $privileged }}
  {{- $roots := list }}
  {{- range $host.driverRoots }}{{ $roots = append $roots (clean (print "/proc/1/root/" .)) }}{{ end }}
  {{- $_ := set $settings "driver-roots" $roots }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict) $selector (include "nearfit.labels" . | fromYaml) | toYaml | nindent 4 }}
  {{- if $surges }}
  annotations:
    # Kubernetes allows no maxUnavailable beside maxSurge, so the pods on standby apply it.
    nearfit.io/max-unavailable: {{ .Values.maxUnavailable | quote }}
  {{- end }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  {{- if $surges }}
  # The readiness probe does the waiting. The controller can lose its timer for minReadySeconds while a node has two
  # pods, and the rollout then stalls.
  minReadySeconds: 0
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ .Values.maxSurge }}, maxUnavailable: 0}
  {{- else }}
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.maxUnavailable }}}
  {{- end }}
  template:
    metadata:
      labels:
        {{- merge (dict) $selector (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "nearfit.name" . }}
      automountServiceAccountToken: {{ $usesApi }}
      enableServiceLinks: false
      hostPID: true
      hostNetwork: {{ .Values.hostNetwork }}
      terminationGracePeriodSeconds: 10
      {{- range $key := list "priorityClassName" "runtimeClassName" "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- if index $.Values $key }}
      {{- pick $.Values $key | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      affinity:
        {{- toYaml $affinity | nindent 8 }}
      containers:
        - name: nearfit
          {{- include "nearfit.image" . | nindent 10 }}
          args: [{{ .Values.mode }}]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- include "nearfit.env" (merge $settings $config) | trim | nindent 12 }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          {{- include "nearfit.probes" $surges | nindent 10 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $privileged }}
            privileged: true
            {{- else }}
            {{- include "nearfit.lockedDown" . | nindent 12 }}
            {{- end }}
          volumeMounts:
            {{- range $mounts }}
            - name: {{ .name }}
              mountPath: {{ .to | quote }}
              readOnly: {{ not .writable }}
              {{- if .follow }}
              # Or the volumes that other pods had at our start could never be unmounted.
              mountPropagation: HostToContainer
              {{- end }}
            {{- end }}
            {{- if not $node }}
            - {name: state, mountPath: /var/lib/nearfit}
            {{- end }}
            {{- if $knobs }}
            - {name: knobs, mountPath: /etc/nearfit, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- range $mounts }}
        - name: {{ .name }}
          hostPath: {path: {{ .from | quote }}, type: Directory{{ if .create }}OrCreate{{ end }}}
        {{- end }}
        {{- if not $node }}
        - {name: state, emptyDir: {sizeLimit: 1Mi}}
        {{- end }}
        {{- if $knobs }}
        - name: knobs
          downwardAPI:
            items:
              - {path: knobs.json, fieldRef: {fieldPath: "metadata.annotations['knobs.nearfit.io/json']"}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
