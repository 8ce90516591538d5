{{/* Templates that ingress.yaml and gateway.yaml share. */}}

{{/* The path prefixes of the router's HTTP APIs. Its other paths, such as /metrics and the probes, stay private. */}}
{{- define "trunkline.apiPaths" -}}
/v1 /v2 /tokenize /detokenize /version /rerank /score /classify /pooling
{{- end }}

{{/* Fails if a path prefix or pattern matches every path. Takes the value's name, its settings and the path. */}}
{{- define "trunkline.refuseCatchAll" -}}
{{- $key := index . 0 -}}
{{- if and (regexMatch "^[/^$.*+?()]*$" (index . 2)) (not (index . 1).exposeMetrics) -}}
{{- fail (printf "%s: the path %q also publishes /metrics and the probes, which need no API key. Name no path to publish only the APIs, or set %s.exposeMetrics" $key (index . 2) $key) -}}
{{- end -}}
{{- end }}
