{{- range $model := include "tokenwire.models" . | fromJsonArray }}
{{- $scaling := $model.engine.autoscaling | default dict }}
{{- $path := $model.path }}
{{- $isOutside := eq $model.engine.kind "none" }}
{{- /* The defaults for a list of models are for those that have engines here. */}}
{{- if and $scaling.enabled (not (and $isOutside $.Values.models $.Values.engine.autoscaling $.Values.engine.autoscaling.enabled)) }}
{{- $fewest := int $model.engine.replicas }}
{{- $most := int ($scaling.maxReplicas | default 4) }}
{{- if $isOutside }}
{{- fail (printf "%s.autoscaling needs the chart's own engines, and %s.kind is none." $path $path) }}
{{- end }}
{{- if or (lt $fewest 1) (gt $fewest $most) }}
{{- fail (printf "With autoscaling, %s.replicas must be from 1 to %s.autoscaling.maxReplicas." $path $path) }}
{{- end }}
{{- $address := required (printf "Autoscaling needs %s.autoscaling.prometheusUrl." $path) $scaling.prometheusUrl }}
{{- /*
The query is the working set in engines' worth of cache: each gateway's ratio, times the engines
that it divided by. That does not fall as engines join, and an engine that is still loading is not
asked for twice. Every gateway sees nearly every run, so the greatest counts, and not their sum.
An empty result must be an error, which keeps the present size, and not a 0.
*/}}
{{- $ofModel := ternary (printf ", model=%q" $model.servedName) "" (not (empty $.Values.models)) }}
{{- $ours := printf "{namespace=%q, job=%q%s}" $.Release.Namespace (include "tokenwire.name" $) $ofModel }}
{{- $query := printf "max(tokenwire_working_set_ratio%s * on (instance) count by (instance) (tokenwire_engine_cache_capacity_tokens%s))" $ours $ours }}
{{- $metadata := dict "serverAddress" $address "query" $query "threshold" (toString ($scaling.targetRatio | default 0.8)) "ignoreNullValues" "false" }}
{{- $trigger := dict "type" "prometheus" "metricType" "AverageValue" "metadata" $metadata }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $model.objects }}
  labels: {{ toJson $model.labels }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $model.objects }} }
  minReplicaCount: {{ $fewest }}
  maxReplicaCount: {{ $most }}
  triggers: [{{ mergeOverwrite $trigger ($scaling.trigger | default dict) | toJson }}]
  advanced:
    horizontalPodAutoscalerConfig:
      # KEDA's own name for it could be over the limit of 63 characters.
      name: {{ $model.objects }}
      behavior:
        # An engine takes minutes to load, so a shorter burst would be over before it served.
        scaleUp:
          stabilizationWindowSeconds: 120
        # An engine that leaves takes its cache along, and the others must prefill those histories.
        scaleDown:
          stabilizationWindowSeconds: {{ mul ($scaling.scaleDownMinutes | default 30) 60 }}
          policies:
            - { type: Pods, value: 1, periodSeconds: 600 }
{{- end }}
{{- end }}
