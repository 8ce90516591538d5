{{- $monitoring := .Values.monitoring }}
{{- $selector := include "trunkline.selector" . }}
{{- if $monitoring.serviceMonitor.enabled }}
{{- range $role := list "router" "worker" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "trunkline.metadata" (list $ (printf "-%s" $role) $selector $monitoring.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include (printf "trunkline.%sSelector" $role) $ | nindent 6 }}
  podTargetLabels: [trunkline-group]
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitoring.serviceMonitor.interval }}
      {{- if and (eq $role "router") $.Values.security.tlsSecret }}
      scheme: https
      tlsConfig: {{ toJson $monitoring.serviceMonitor.tlsConfig }}
      {{- end }}
{{- end }}
{{- end }}
{{- if $monitoring.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "trunkline.metadata" (list . "" $selector $monitoring.prometheusRule.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "trunkline.metadata" (list . "-dashboard" $selector $monitoring.dashboard.labels) | nindent 2 }}
data:
  trunkline.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
