{{- define "nearfit.selected" -}}
name: {{ include "nearfit.name" (first .) }}
namespace: {{ (first .).Release.Namespace }}
labels:
  {{- merge (dict) (last . | default dict) (include "nearfit.labels" (first .) | fromYaml) | toYaml | nindent 2 }}
{{- end -}}

{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "nearfit.selected" (list . .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- omit (include "nearfit.selector" . | fromYaml) "app.kubernetes.io/component" | toYaml | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      honorLabels: true
      relabelings:
        # By node, so that series go on through an upgrade.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        # The scheduler and the Ray exporter share a node with the DaemonSet's pod.
        # The suffix of nodeConfigs is cut off, so that series also go on when a node's label changes.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], regex: "(.*?)(-config)?", targetLabel: component}
        # Or the series that belong to no pod would be charged to nearfit's own.
        - {action: labeldrop, regex: namespace|pod|container}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "nearfit.selected" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nearfit.selected" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  nearfit.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
