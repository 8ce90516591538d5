{{- /* Values that are each valid, but that together would not work or would be ignored. It renders nothing. */}}
{{- $mutual := .Values.security.mutualTls }}
{{- if ne (list $mutual.routerCertSecret $mutual.workerCertSecret | compact | len) ($mutual.enabled | ternary 2 0) }}
{{- fail "security.mutualTls: set enabled, routerCertSecret and workerCertSecret together" }}
{{- end }}

{{- $monitor := .Values.monitoring.serviceMonitor }}
{{- if and $monitor.enabled (ne (empty .Values.security.tlsSecret) (empty $monitor.tlsConfig)) }}
{{- fail "monitoring.serviceMonitor.tlsConfig and security.tlsSecret need each other" }}
{{- end }}

{{- $policy := .Values.networkPolicy }}
{{- if and (not $policy.enabled) (or $policy.clientsFrom $policy.metricsFrom) }}
{{- fail "networkPolicy.clientsFrom and metricsFrom need networkPolicy.enabled" }}
{{- end }}
{{- if and $monitor.enabled $policy.clientsFrom (not $policy.metricsFrom) }}
{{- fail "networkPolicy.clientsFrom would keep Prometheus from the routers: name it in networkPolicy.metricsFrom" }}
{{- end }}

{{- if and .Values.serviceAccount.name .Values.serviceAccount.annotations }}
{{- fail "serviceAccount.annotations are only for the account that the chart makes: leave serviceAccount.name empty" }}
{{- end }}

{{- $ports := .Values.ports }}
{{- if or (eq (int $ports.routerGrpc) (int $ports.routerHttp)) (eq (int $ports.workerGrpc) (int $ports.workerHttp)) }}
{{- fail "ports: a role's gRPC and HTTP ports must differ" }}
{{- end }}

{{- range $group, $worker := include "trunkline.workerGroups" . | fromJson }}
{{- $scaling := $worker.autoscaling }}
{{- $problem := "" }}
{{- if not $scaling.enabled }}
  {{- if $scaling.schedule }}{{ $problem = "schedule needs autoscaling.enabled" }}{{ end }}
{{- else if not $.Values.monitoring.prometheusUrl }}
  {{- $problem = "enabled needs monitoring.prometheusUrl" }}
{{- else if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
  {{- $problem = "minReplicas is above maxReplicas" }}
{{- else if and (eq (int $scaling.minReplicas) 0) (eq $worker.pool "interactive") (not $scaling.schedule) }}
  {{- $problem = "minReplicas 0 needs a schedule: requests for a model with no worker fail, so no queue would wake it" }}
{{- end }}
{{- range $scaling.schedule }}
  {{- if eq .start .end }}{{ $problem = "schedule has a window that ends as it starts" }}{{ end }}
  {{- if gt (int .replicas) (int $scaling.maxReplicas) }}{{ $problem = "schedule has replicas above maxReplicas" }}{{ end }}
{{- end }}
{{- with $problem }}{{ fail (printf "worker group %s: autoscaling.%s" $group .) }}{{ end }}
{{- end }}
