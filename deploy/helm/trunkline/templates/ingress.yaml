{{- /* Controllers choose a backend's protocol for a whole Ingress, so HTTP and gRPC each get their own. */}}
{{- $name := include "trunkline.name" . }}
{{- $selector := include "trunkline.routerSelector" . }}
{{- range $key, $port := dict "ingress" "http" "grpcIngress" "grpc" }}
{{- $ingress := get $.Values $key | default dict }}
{{- if $ingress.enabled }}
{{- if not $ingress.hosts }}{{ fail (printf "%s.enabled needs %s.hosts, such as [{host: llm.example.com}]" $key $key) }}{{ end }}
{{- $suffix := eq $port "grpc" | ternary "-grpc" "" }}
{{- $defaultPaths := list }}
{{- range eq $port "grpc" | ternary "/" (include "trunkline.apiPaths" $) | splitList " " }}
{{- $defaultPaths = append $defaultPaths (dict "path" .) }}
{{- end }}

{{- /*
ingress-nginx would end a request after 60 silent seconds, and refuse a body over 1 MiB. The timeouts here are just
below the router's idle timeout. The router checks a request's key before it reads the body, and limits its size.
*/}}
{{- $protocol := printf "%s%s" (upper $port) ($.Values.security.tlsSecret | empty | ternary "" "S") }}
{{- $annotations := dict }}
{{- range $setting, $value := dict "backend-protocol" $protocol "proxy-read-timeout" "3600" "proxy-send-timeout" "3600"
  "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-body-size" "0" }}
{{- $_ := set $annotations (printf "nginx.ingress.kubernetes.io/%s" $setting) $value }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "trunkline.metadata" (list $ $suffix $selector $ingress.labels) | nindent 2 }}
  annotations: {{- mergeOverwrite $annotations ($ingress.annotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - http:
        paths:
          {{- range .paths | default $defaultPaths }}
          {{- $type := .pathType | default "Prefix" }}
          {{- if eq $port "http" }}{{ include "trunkline.refuseMetrics" (list $key $ingress .path $type) }}{{ end }}
          - path: {{ quote .path }}
            pathType: {{ $type }}
            backend:
              service: {name: {{ $name }}{{ $suffix }}, port: {name: {{ $port }}}}
          {{- end }}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
