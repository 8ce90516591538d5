{{- $name := include "trunkline.name" . }}
{{- $selector := include "trunkline.routerSelector" . }}
{{- $http := .Values.httpRoute | default dict }}
{{- $grpc := .Values.grpcRoute | default dict }}

{{- $apiMatches := list }}
{{- range include "trunkline.apiPaths" . | splitList " " }}
{{- $apiMatches = append $apiMatches (dict "path" (dict "type" "PathPrefix" "value" .)) }}
{{- end }}

{{- range $key, $kind := dict "httpRoute" "HTTPRoute" "grpcRoute" "GRPCRoute" }}
{{- $isHttp := eq $key "httpRoute" }}
{{- $route := $isHttp | ternary $http $grpc }}
{{- if $route.enabled }}
{{- if not $route.parentRefs }}{{ fail (printf "%s.enabled needs %s.parentRefs, such as [{name: my-gateway}]" $key $key) }}{{ end }}
{{- $port := $isHttp | ternary $.Values.ports.routerHttp $.Values.ports.routerGrpc | int }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "trunkline.metadata" (list $ ($isHttp | ternary "" "-grpc") $selector $route.labels) | nindent 2 }}
  {{- with $route.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{- toYaml $route.parentRefs | nindent 4 }}
  {{- with $route.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range $route.rules | default (list dict) }}
    {{- /* The API server's defaults are spelled out, or GitOps tools would report drift that no value can fix. */}}
    {{- $rule := set (deepCopy .) "backendRefs" (list (dict "group" "" "kind" "Service" "name" $name "port" $port "weight" 1)) }}
    {{- if $isHttp }}
      {{- $_ := set $rule "matches" (.matches | default $apiMatches) }}
      {{- /* Many gateways end a request after 15 s by default, even while it streams. 0s means no limit. */}}
      {{- if not (hasKey . "timeouts") }}{{ $_ := set $rule "timeouts" (dict "request" "0s") }}
      {{- else if not .timeouts }}{{ $_ := unset $rule "timeouts" }}{{ end }}
      {{- range $rule.matches }}
        {{- include "trunkline.refuseMetrics" (list $key $route (dig "path" "value" "/" .) (dig "path" "type" "" .)) }}
      {{- end }}
      {{- range .filters }}
        {{- include "trunkline.refuseMetrics" (list $key $route (dig "urlRewrite" "path" "replacePrefixMatch" "none" .) "") }}
        {{- include "trunkline.refuseMetrics" (list $key $route (dig "urlRewrite" "path" "replaceFullPath" "" .) "Exact") }}
      {{- end }}
    {{- end }}
    - {{ toYaml $rule | indent 6 | trim }}
    {{- end }}
{{- end }}
{{- end }}

{{- /* A listener accepts only one of an HTTPRoute and a GRPCRoute whose hostnames overlap. */}}
{{- if and $http.enabled $grpc.enabled }}
{{- range $parent := $http.parentRefs }}
{{- if has $parent $grpc.parentRefs }}
  {{- range $first := $http.hostnames | default (list "*") }}
  {{- range $second := $grpc.hostnames | default (list "*") }}
    {{- if or (eq $first $second) (and (hasPrefix "*" $first) (hasSuffix (trimPrefix "*" $first) $second))
      (and (hasPrefix "*" $second) (hasSuffix (trimPrefix "*" $second) $first)) }}
    {{- fail (printf "httpRoute and grpcRoute overlap on the gateway %s, which would accept only one of them: give them different hostnames, or different listeners with sectionName" $parent.name) }}
    {{- end }}
  {{- end }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- $policy := .Values.backendTLSPolicy | default dict }}
{{- $wanted := dig "enabled" true $policy }}
{{- if and $wanted (or $http.enabled $grpc.enabled) .Values.security.tlsSecret }}
{{- if not (and $policy.validation $policy.validation.hostname (ne (empty $policy.validation.caCertificateRefs) (empty $policy.validation.wellKnownCACertificates))) }}
{{- fail "with security.tlsSecret, the gateway must connect to the routers with TLS: give backendTLSPolicy.validation a hostname and either caCertificateRefs or wellKnownCACertificates, or set backendTLSPolicy.enabled to false if you configure that elsewhere" }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata: {{- include "trunkline.metadata" (list . "" $selector) | nindent 2 }}
spec:
  targetRefs:
    - {group: "", kind: Service, name: {{ $name }}}
  validation: {{- toYaml $policy.validation | nindent 4 }}
{{- else if and $wanted $policy.validation }}
{{- fail "backendTLSPolicy.validation needs security.tlsSecret, and httpRoute or grpcRoute. It does not apply to an Ingress" }}
{{- end }}
