{{/*
What gateways, engines and Valkey have in common. PART is `gateway`, a model's `engine` or `valkey`.
A value that is not set renders nothing, since any change to a pod's template restarts it.
*/}}

{{/* Takes (list PART LABELS), where LABELS is the chart's own, as YAML. */}}
{{- define "tokenwire.podLabels" -}}
{{- $own := include "tokenwire.texts" (first .).podLabels | fromJson }}
{{- range list "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" "tokenwire/model" }}
{{- if hasKey $own . }}{{ fail (printf "podLabels cannot set %s, by which the chart selects its pods." .) }}{{ end }}
{{- end }}
{{- merge $own (last . | fromYaml) | toJson }}
{{- end }}

{{/* Takes (list PART NAME), where NAME is that of an account that the chart creates unnamed. */}}
{{- define "tokenwire.serviceAccount" -}}
{{- $account := (first .).serviceAccount | default dict }}
{{- $account.name | default (ternary (last .) "" (not (not $account.create))) }}
{{- end }}

{{/* Takes (list $ PART NAME), with NAME as above. */}}
{{- define "tokenwire.pod" -}}
{{- $part := index . 1 -}}
# A Service named tokenwire would set TOKENWIRE_PORT=tcp://..., and one named vllm VLLM_PORT.
enableServiceLinks: false
automountServiceAccountToken: {{ ($part.serviceAccount | default dict).automount | default false }}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ include "tokenwire.texts" $part.nodeSelector }}
tolerations: {{ toJson $part.tolerations }}
{{- with include "tokenwire.serviceAccount" (rest .) }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with $part.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- with $part.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes (list "field" VALUE), and gives the field only if it has a value. */}}
{{- define "tokenwire.optional" -}}
{{- with last . }}{{ first $ }}: {{ toJson . }}{{ end }}
{{- end }}

{{/* The `annotations` field of a Service or an account, from its values. */}}
{{- define "tokenwire.annotations" -}}
{{- with (. | default dict).annotations }}annotations: {{ include "tokenwire.texts" . }}{{ end }}
{{- end }}

{{- define "tokenwire.gracePeriod" -}}
terminationGracePeriodSeconds: {{ add .Values.shutdown.preStopSeconds .Values.shutdown.drainSeconds 10 }}
{{- end }}

{{- define "tokenwire.preStop" -}}
{{- with .Values.shutdown.preStopSeconds -}}
lifecycle:
  preStop:
    sleep: { seconds: {{ . }} }
{{- end }}
{{- end }}
