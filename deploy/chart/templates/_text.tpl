{{/* Users' values as the text that they wrote, whatever YAML or Kubernetes would make of them. */}}

{{/* A scalar as a string. `toString` would write 1048576 as 1.048576e+06. */}}
{{- define "tokenwire.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) }}
{{- end }}

{{/* A map of labels or annotations, as JSON whose values are all strings. */}}
{{- define "tokenwire.texts" -}}
{{- $texts := dict }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $texts $key (include "tokenwire.text" $value) }}{{ end }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{/* A name for a container's argument or variable, where Kubernetes would expand $(NAME) and $$. */}}
{{- define "tokenwire.literal" -}}
{{ ternary (replace "$" "$$" .) . (regexMatch "[$][$(]" .) }}
{{- end }}

{{/* A list as container arguments. As in any pod, $(NAME) in one is a variable. */}}
{{- define "tokenwire.args" -}}
[{{ range $i, $arg := . }}{{ if $i }}, {{ end }}{{ include "tokenwire.text" $arg | toJson }}{{ end }}]
{{- end }}

{{/* A map of tables as TOML. JSON's strings, numbers and lists are TOML's too; `toToml` writes 60 as 60.0. */}}
{{- define "tokenwire.toml" -}}
{{- range $name, $fields := . }}[{{ toJson $name }}]
{{ range $field, $value := $fields }}{{ $field }} = {{ toJson $value }}
{{ end }}
{{ end }}
{{- end }}

{{/* A user's `env`, as items of a YAML list. */}}
{{- define "tokenwire.env" -}}
{{- range . }}
{{- $entry := deepCopy . }}
{{- if not (kindIs "invalid" .value) }}{{ $_ := set $entry "value" (include "tokenwire.text" .value) }}{{ end }}
- {{ toJson $entry }}
{{- end }}
{{- end }}
