{{- $security := .Values.security }}
{{- $secrets := dict "worker" $security.workerSecret "mutual-tls" $security.mutualTls.workerCertSecret }}
{{- range $group, $worker := include "trunkline.workerGroups" . | fromJson }}
{{- $suffix := printf "-worker-%s" $group }}
{{- $selector := printf "%s\ntrunkline-group: %q" (include "trunkline.workerSelector" $) $group }}

{{- $env := list (dict "name" "HF_HOME" "value" "/models/huggingface") (dict "name" "TRUNKLINE_CACHE_DIR" "value" "/cache") }}
{{- if eq $worker.device "cuda" }}
{{- /* GKE mounts the driver here, and leaves it to the pod to add it to the library path. */}}
{{- $env = append $env (dict "name" "LD_LIBRARY_PATH" "value" "/usr/local/nvidia/lib64:/usr/local/nvidia/lib") }}
{{- end }}
{{- with $worker.hubTokenSecret }}
{{- $env = append $env (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "token"))) }}
{{- end }}
{{- $spans := gt (int $worker.nodes) 1 }}
{{- $ranks := div (include "trunkline.numRanks" $worker) $worker.nodes | int }}
{{- if $spans }}
{{- $index := dict "fieldRef" (dict "fieldPath" "metadata.labels['apps.kubernetes.io/pod-index']") }}
{{- $env = append $env (dict "name" "NODE_RANK" "valueFrom" $index) }}
{{- end }}

{{- /* A CPU worker sizes its thread pool and its KV cache from its limits, so limits must always be set. */}}
{{- $resources := deepCopy $worker.resources }}
{{- $limits := $resources.limits | default dict }}
{{- $requests := $resources.requests | default dict }}
{{- $hostTier := $worker.options.kvOffloadingSize | default 0 | float64 | ceil | int }}
{{- if eq $worker.device "cuda" }}
{{- $_ := set $resources "requests" (merge $requests (pick $limits "cpu" "memory") (dict "cpu" (mul 4 $ranks | toString) "memory" (printf "%dGi" (mul 16 $ranks | add $hostTier)))) }}
{{- if not (keys $limits | join " " | regexMatch "nvidia.com/|/gpu") }}{{ $_ := set $limits "nvidia.com/gpu" $ranks }}{{ end }}
{{- else }}
{{- $_ := merge $limits (pick $requests "cpu" "memory") (dict "cpu" (mul 2 $ranks | toString) "memory" (printf "%dGi" (mul 4 $ranks | add $hostTier))) }}
{{- end }}
{{- $_ := set $resources "limits" $limits }}

{{- $volumes := list
  (dict "name" "models" "mountPath" "/models" "source" ($worker.modelVolume | default (dict "emptyDir" dict)))
  (dict "name" "cache" "mountPath" "/cache" "source" ($worker.cacheVolume | default (dict "emptyDir" dict))) }}
{{- with $worker.kvOffloadingVolume }}
{{- $volumes = append $volumes (dict "name" "kv-cache" "mountPath" "/kv-cache" "source" .) }}
{{- end }}
{{- if or $spans (gt $ranks 1) }}
{{- $memory := dict "emptyDir" (dict "medium" "Memory" "sizeLimit" $worker.sharedMemory) }}
{{- $volumes = append $volumes (dict "name" "shm" "mountPath" "/dev/shm" "source" $memory) }}
{{- end }}

{{- $pod := dict "root" $ "role" $worker "selector" $selector "suffix" $suffix "env" $env "scheme" "HTTP"
  "image" (printf "trunkline-worker-%s" $worker.device) "grpcPort" $.Values.ports.workerGrpc "httpPort" $.Values.ports.workerHttp
  "container" "worker" "title" (printf "worker group %s" $group) "secrets" $secrets "volumes" $volumes }}
{{- include "trunkline.checkPod" $pod }}
---
apiVersion: apps/v1
kind: {{ $spans | ternary "StatefulSet" "Deployment" }}
metadata: {{- include "trunkline.metadata" (list $ $suffix $selector) | nindent 2 }}
spec:
  {{- if $spans }}
  replicas: {{ mul $worker.replicas $worker.nodes }}
  serviceName: {{ include "trunkline.name" $ }}-workers
  # Node 0 is not ready until the others have joined it, so the pods must start together.
  podManagementPolicy: Parallel
  {{- else }}
  {{- if not $worker.autoscaling.enabled }}
  replicas: {{ int $worker.replicas }}
  {{- end }}
  # This gives routers time to connect to a new worker before the next old one drains.
  minReadySeconds: 10
  progressDeadlineSeconds: {{ add $worker.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $worker.rollout }}
  {{- end }}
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
            {{- if $worker.kvOffloadingVolume }}
            {{- /* The worker must own its folder, and a volume's top belongs to root. */}}
            - --kv-offloading-dir=/kv-cache/pages
            {{- end }}
            {{- if $spans }}
            - --nnodes={{ int $worker.nodes }}
            - --node-rank=$(NODE_RANK)
            - --master-addr={{ include "trunkline.name" $ }}{{ $suffix }}-0.{{ include "trunkline.name" $ }}-workers
            {{- end }}
            - --pool={{ $worker.pool }}
            - --device={{ $worker.device }}
            {{- $ofModel := and $worker.model $worker.extraModels | empty | ternary "" (printf "%s=" $worker.model) }}
            {{- with $worker.servedModelName }}
            - {{ printf "--served-model-name=%s%s" $ofModel . | quote }}
            {{- end }}
            {{- with $worker.revision }}
            - {{ printf "--revision=%s%s" $ofModel . | quote }}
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
          volumeMounts: {{- include "trunkline.mounts" $pod | nindent 12 }}
      volumes: {{- include "trunkline.volumes" $pod | nindent 8 }}
{{- include "trunkline.disruptionBudget" $pod }}
{{- if and $spans $.Values.networkPolicy.enabled }}
---
# gloo and NCCL choose their own ports, so the pods of one worker may reach each other on any port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "trunkline.metadata" (list $ $suffix $selector) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- $selector | nindent 14 }}
{{- end }}
{{- end }}
