{{- if .Values.models }}
{{- range list "tokenizer" "chat-template" "reply-format" "served-model-name" "revision" "trust-remote-code" "conversation-namespace" "models" }}
{{- if include "tokenwire.hasOption" (list $ .) }}
{{- fail (printf "With models, each entry has its own settings. Remove --%s from gateway.args or gateway.env." .) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tokenwire.name" . }}-models
  labels: {{- include "tokenwire.labels" (list . "gateway") | nindent 4 }}
data:
  models.toml: {{ include "tokenwire.modelsFile" . | toJson }}
{{- end }}
