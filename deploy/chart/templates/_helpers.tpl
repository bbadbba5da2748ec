{{- define "tokenwire.name" -}}
{{- if contains .Chart.Name .Release.Name }}{{ .Release.Name | trunc 50 | trimSuffix "-" }}
{{- else }}{{ printf "%s-%s" .Release.Name .Chart.Name | trunc 50 | trimSuffix "-" }}{{ end }}
{{- end }}

{{/* These two take (list $ "component"). */}}
{{- define "tokenwire.selector" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tokenwire.labels" -}}
{{ include "tokenwire.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Takes (list "VARIABLE" "secret" "key"). */}}
{{- define "tokenwire.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: { name: {{ index . 1 | quote }}, key: {{ index . 2 }} }
{{- end }}

{{- define "tokenwire.engineSecret" -}}
{{ .Values.auth.existingEngineSecret | default (include "tokenwire.name" .) }}
{{- end }}

{{- define "tokenwire.hubToken" -}}
{{- if .Values.hub.existingSecret -}}
{{ include "tokenwire.fromSecret" (list "HF_TOKEN" .Values.hub.existingSecret "token") }}
{{- else if .Values.hub.token -}}
{{ include "tokenwire.fromSecret" (list "HF_TOKEN" (include "tokenwire.name" .) "hub-token") }}
{{- end }}
{{- end }}

{{/* Takes (list $ "option"). Not empty if gateway.args or gateway.env gives that option. */}}
{{- define "tokenwire.hasOption" -}}
{{- $gateway := (first .).Values.gateway }}
{{- $variable := print "TOKENWIRE_" (last . | upper | replace "-" "_") }}
{{- range $gateway.env }}{{ if eq .name $variable }}true{{ end }}{{ end }}
{{- range $gateway.args }}{{ if regexMatch (printf "^--%s(=|$)" (last $)) (toString .) }}true{{ end }}{{ end }}
{{- end }}

{{/* What a client outside the cluster may reach. Metrics name the engines, and are not here. */}}
{{- define "tokenwire.publicPaths" -}}
prefix: [/v1, /inference, /conversations, /static]
exact: [/, /docs, /openapi.json, /health, /tokenize, /detokenize, /tokenizer_info]
{{- end }}

{{/* The `valkey` values. `helm upgrade --reuse-values` from a release without them gives none. */}}
{{- define "tokenwire.valkey" -}}
{{- $defaults := dict "enabled" true "image" "valkey/valkey:9.1-alpine" "memoryMiB" 512 "cpu" "100m" "nodeSelector" dict "tolerations" list "podAnnotations" dict }}
{{- range $key, $value := .Values.valkey }}{{ $_ := set $defaults $key $value }}{{ end }}
{{- toYaml $defaults }}
{{- end }}

{{/* Not empty if there may be several gateways, and no value gives them a store. */}}
{{- define "tokenwire.needsStore" -}}
{{- $gateway := .Values.gateway }}
{{- $hasStore := or .Values.conversations.store .Values.conversations.existingSecret (include "tokenwire.hasOption" (list . "store")) }}
{{- if and (not $hasStore) (or $gateway.autoscaling.enabled (gt (int $gateway.replicas) 1)) }}true{{ end }}
{{- end }}

{{- define "tokenwire.runsValkey" -}}
{{- if (include "tokenwire.valkey" . | fromYaml).enabled }}{{ include "tokenwire.needsStore" . }}{{ end }}
{{- end }}

{{/*
Takes (list $ "VARIABLE"). Whoever gives their own engine key may run only `helm template`, which
would generate a new password each time. So that key is then the password too.
*/}}
{{- define "tokenwire.valkeyPassword" -}}
{{- $root := first . }}
{{- $own := (include "tokenwire.valkey" $root | fromYaml).existingSecret }}
{{- if $own -}}
{{ include "tokenwire.fromSecret" (list (last .) $own "password") }}
{{- else if $root.Values.auth.existingEngineSecret -}}
{{ include "tokenwire.fromSecret" (list (last .) $root.Values.auth.existingEngineSecret "engine-key") }}
{{- else -}}
{{ include "tokenwire.fromSecret" (list (last .) (include "tokenwire.name" $root) "valkey-password") }}
{{- end }}
{{- end }}
