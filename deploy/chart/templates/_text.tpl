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

{{/*
A scalar for a container's argument or variable, as JSON. There Kubernetes would replace $(NAME)
with a variable's value, which may be a key, and $$ with $.
*/}}
{{- define "tokenwire.literal" -}}
{{- $text := include "tokenwire.text" . }}
{{- ternary (replace "$" "$$" $text) $text (regexMatch "[$][$(]" $text) | toJson }}
{{- end }}

{{/* Takes (list ARGUMENTS ENV). $(NAME) stays a reference only if the user's own ENV has NAME. */}}
{{- define "tokenwire.args" -}}
{{- $args := list }}
{{- range first . }}
{{- $arg := include "tokenwire.literal" . }}
{{- range last $ }}{{ $arg = replace (printf "$$(%s)" .name) (printf "$(%s)" .name) $arg }}{{ end }}
{{- $args = append $args $arg }}
{{- end }}
{{- with regexFind `--[a-z-]+-(key|password)(","|=)[$][$][(]\w+[)]` (join "," $args) }}
{{- fail (printf "In args, %s would make that text the key. Give the variable in env." (replace `","` " " . | replace "$$" "$")) }}
{{- end -}}
[{{ join ", " $args }}]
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
