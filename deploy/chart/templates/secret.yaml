{{- $name := include "tokenwire.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $training := .Values.training | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "gateway") | nindent 4 }}
data:
  {{- if not .Values.auth.existingSecret }}
  api-key: {{ get $kept "api-key" | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
  {{- if not .Values.auth.existingEngineSecret }}
  engine-key: {{ get $kept "engine-key" | default (randAlphaNum 40 | b64enc) }}
  valkey-password: {{ get $kept "valkey-password" | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
  {{- if and $training.enabled (not $training.existingSecret) }}
  admin-key: {{ get $kept "admin-key" | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
  {{- with .Values.hub.token }}
  hub-token: {{ b64enc . }}
  {{- end }}
