{{- $name := include "trunkline.name" . }}
{{- range $group, $worker := include "trunkline.workerGroups" . | fromJson }}
{{- $scaling := $worker.autoscaling }}
{{- if $scaling.enabled }}
{{- $suffix := printf "-worker-%s" $group }}
{{- $served := $worker.servedModelName | default $worker.model }}
{{- $models := printf "=%q" $served }}
{{- if $worker.options.maxLoadedModels }}
  {{- $patterns := list }}
  {{- range prepend $worker.extraModels $served | compact }}{{ $patterns = append $patterns (regexQuoteMeta .) }}{{ end }}
  {{- $models = join "|" $patterns | printf "=~%q" }}
{{- end }}
{{- $queued := printf "sum(trunkline_router_queued_tokens{namespace=%q,service=%q,model_name%s,pool=%q})"
  $.Release.Namespace $name $models $worker.pool }}
{{- $running := printf "sum({__name__=~\"trunkline_(num_requests_running|batcher_waiting|model_requests_held)\",namespace=%q,service=\"%s-workers\",trunkline_group=%q})"
  $.Release.Namespace $name $group }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "trunkline.metadata" (list $ $suffix (include "trunkline.workerSelector" $)) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $name }}{{ $suffix }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  cooldownPeriod: {{ int $scaling.scaleDownDelaySeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      # KEDA's default name adds a prefix, which can exceed the limit of 63 characters.
      name: {{ $name }}{{ $suffix }}
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int $scaling.scaleDownDelaySeconds }}
          policies: [{type: Pods, value: 1, periodSeconds: 60}]
  triggers:
    - type: prometheus
      name: queued-tokens
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        query: {{ quote $queued }}
        threshold: {{ int $scaling.targetQueuedTokens | quote }}
    # The queue is empty whenever there are enough workers, so scaling on it alone would shrink a busy group.
    - type: prometheus
      name: running-sequences
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        query: {{ quote $running }}
        threshold: {{ int $scaling.targetRunningSequences | quote }}
    {{- range $scaling.schedule }}
    - type: cron
      metadata:
        start: {{ quote .start }}
        end: {{ quote .end }}
        timezone: {{ quote .timezone }}
        desiredReplicas: {{ int .replicas | quote }}
    {{- end }}
{{- end }}
{{- end }}
