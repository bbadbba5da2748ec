{{- $teams := .Values.teams | default dict }}
{{- if and $teams.existingSecret $teams.definitions }}
{{- fail "Give teams.existingSecret or teams.definitions, not both." }}
{{- end }}
{{- with $teams.definitions }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tokenwire.name" $ }}-teams
  labels: {{- include "tokenwire.labels" (list $ "gateway") | nindent 4 }}
data:
  teams.toml: {{ include "tokenwire.toml" . | b64enc }}
{{- end }}
