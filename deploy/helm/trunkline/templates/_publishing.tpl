{{/* Templates that ingress.yaml and gateway.yaml share. */}}

{{/* The path prefixes of the router's HTTP APIs. Its other paths, such as /metrics and the probes, stay private. */}}
{{- define "trunkline.apiPaths" -}}
/v1 /v2 /tokenize /detokenize /version /rerank /score /classify /pooling
{{- end }}

{{/*
Fails if a path publishes /metrics. Takes the value's name, its settings, the path and its type. Controllers read any
type but Exact as a prefix, a glob or a regex, so it is tried as each.
*/}}
{{- define "trunkline.refuseMetrics" -}}
{{- $key := index . 0 -}}
{{- $path := index . 2 -}}
{{- $matches := eq $path "/metrics" -}}
{{- if ne (index . 3) "Exact" -}}
{{- $stem := regexReplaceAll "[/^$.*+?()]*$" $path "" -}}
{{- $matches = or (hasPrefix $stem "/metrics") (regexMatch (printf "(?i)^(?:%s)" $path) "/metrics") -}}
{{- end -}}
{{- if and $matches (not (index . 1).exposeMetrics) -}}
{{- fail (printf "%s: the path %q publishes /metrics, which needs no API key. Name no path to publish only the APIs, or set %s.exposeMetrics" $key $path $key) -}}
{{- end -}}
{{- end }}
