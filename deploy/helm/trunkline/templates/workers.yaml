{{- $security := .Values.security }}
{{- $secrets := dict "worker" $security.workerSecret "mutual-tls" $security.mutualTls.workerCertSecret }}
{{- range $group, $worker := include "trunkline.workerGroups" . | fromJson }}
{{- $suffix := printf "-worker-%s" $group }}
{{- $selector := printf "%s\ntrunkline-group: %q" (include "trunkline.workerSelector" $) $group }}

{{- $env := list (dict "name" "HF_HOME" "value" "/models/huggingface") (dict "name" "TRUNKLINE_CACHE_DIR" "value" "/cache") }}
{{- with $worker.hubTokenSecret }}
{{- $env = append $env (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "token"))) }}
{{- end }}

{{- /* A CPU worker sizes its threads and its KV pool from its limits, so it must have some. */}}
{{- $resources := deepCopy $worker.resources }}
{{- $limits := $resources.limits | default dict }}
{{- $requests := $resources.requests | default dict }}
{{- if eq $worker.device "cuda" }}
{{- $_ := set $resources "requests" (merge $requests (pick $limits "cpu" "memory") (dict "cpu" "4" "memory" "16Gi")) }}
{{- if not (keys $limits | join " " | regexMatch "nvidia.com/|/gpu") }}{{ $_ := set $limits "nvidia.com/gpu" 1 }}{{ end }}
{{- else }}
{{- $_ := merge $limits (pick $requests "cpu" "memory") (dict "cpu" "2" "memory" "4Gi") }}
{{- end }}
{{- $_ := set $resources "limits" $limits }}

{{- $pod := dict "root" $ "role" $worker "selector" $selector "suffix" $suffix "env" $env "scheme" "HTTP"
  "image" (printf "trunkline-worker-%s" $worker.device) "grpcPort" $.Values.ports.workerGrpc "httpPort" $.Values.ports.workerHttp }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "trunkline.metadata" (list $ $suffix $selector) | nindent 2 }}
spec:
  {{- if not $worker.autoscaling.enabled }}
  replicas: {{ int $worker.replicas }}
  {{- end }}
  # Routers get time to connect to a new worker before the next old one drains.
  minReadySeconds: 10
  progressDeadlineSeconds: {{ add $worker.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $worker.rollout }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata: {{- include "trunkline.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "trunkline.pod" $pod | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $worker.drainSeconds 10 }}
      containers:
        - name: worker
          {{- include "trunkline.container" $pod | nindent 10 }}
          args:
            - worker
            {{- range prepend $worker.extraModels $worker.model | compact }}
            - {{ quote . }}
            {{- end }}
            {{- with $worker.modelRepository }}
            - {{ printf "--model-repository=%s" . | quote }}
            {{- end }}
            - --pool={{ $worker.pool }}
            - --device={{ $worker.device }}
            {{- with $worker.servedModelName }}
            - {{ printf "--served-model-name=%s" . | quote }}
            {{- end }}
            {{- if $security.mutualTls.enabled }}
            - --tls-cert=/secrets/mutual-tls/tls.crt
            - --tls-key=/secrets/mutual-tls/tls.key
            - --tls-client-ca=/secrets/mutual-tls/ca.crt
            {{- end }}
            {{- include "trunkline.args" $pod | nindent 12 }}
          env: {{- include "trunkline.env" $pod | nindent 12 }}
          startupProbe:
            httpGet: {path: /health, port: http, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $worker.startupSeconds 4) 5 }}
          resources: {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: cache, mountPath: /cache}
            {{- include "trunkline.mounts" $secrets | nindent 12 }}
      volumes:
        - {{ $worker.modelVolume | default (dict "emptyDir" dict) | merge (dict "name" "models") | toJson }}
        - {{ $worker.cacheVolume | default (dict "emptyDir" dict) | merge (dict "name" "cache") | toJson }}
        {{- include "trunkline.volumes" $secrets | nindent 8 }}
{{- include "trunkline.disruptionBudget" $pod }}
{{- end }}
