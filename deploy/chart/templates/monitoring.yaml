{{- $name := include "tokenwire.name" . }}
{{- $labels := merge (include "tokenwire.labels" (list . "gateway") | fromYaml) (include "tokenwire.texts" .Values.monitoring.labels | fromJson) }}
{{- $models := include "tokenwire.models" . | fromJsonArray }}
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
{{- if .Values.monitoring.engines }}
{{- if not .Values.monitoring.serviceMonitor }}{{ fail "monitoring.engines needs monitoring.serviceMonitor." }}{{ end }}
{{- range $models }}
{{- if ne .engine.kind "none" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .objects }}
  labels: {{ merge (deepCopy .labels) $labels | toJson }}
spec:
  selector:
    matchLabels: {{ toJson .selector }}
  endpoints:
    # Neither kind asks for a key here, so Prometheus is given none.
    - port: {{ ternary "metrics" "http" (eq .engine.kind "tokenwire") }}
      relabelings:
        # A tokenwire engine has metrics of the same names as a gateway's.
        - { targetLabel: job, replacement: {{ $name }}-engines }
{{- end }}
{{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  {{- /* A model whose engines never started has no metrics, and is down all the same. */}}
  {{- $listed := list }}
  {{- range .Values.models }}
  {{- $model := .servedName | default .model | replace "$" "$$" }}
  {{- $listed = append $listed (printf `or label_replace(max by (namespace, job) (tokenwire_streams{job=~".+"}), "model", %q, "", "")` $model) }}
  {{- end }}
  {{- .Files.Get "files/alerts.yaml" | replace "# LISTED" (sortAlpha $listed | join " ") | replace `job=~".+"` (printf "namespace=%q, job=%q" .Release.Namespace $name) | nindent 2 }}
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
