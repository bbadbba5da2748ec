{{- $name := include "tokenwire.name" . }}
{{- $labels := merge (include "tokenwire.labels" (list . "gateway") | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  # The peers Service lists gateways that are not ready too, and those matter most.
  selector:
    matchLabels: {{- include "tokenwire.selector" (list . "peers") | nindent 6 }}
  endpoints:
    - port: metrics
      relabelings:
        - { targetLabel: job, replacement: {{ $name }} }
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `job=~".+"` (printf "namespace=%q, job=%q" .Release.Namespace $name) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  tokenwire.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
