{{/* Templates that routers and workers share. Most take the dict that router.yaml and workers.yaml call $pod. */}}

{{- define "trunkline.podMetadata" -}}
labels:
  {{- merge (fromYaml .selector) .role.podLabels (.root.Values.commonLabels | default dict) | toYaml | nindent 2 }}
{{- with .role.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "trunkline.pod" -}}
{{- $values := .root.Values -}}
serviceAccountName: {{ $values.serviceAccount.name | default (include "trunkline.name" .root) }}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick .role "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- .selector | nindent 8 }}
{{- with include "trunkline.initContainers" . }}
initContainers: {{- nindent 2 . }}
{{- end }}
{{- end }}

{{- define "trunkline.securityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "trunkline.ports" -}}
- {name: grpc, containerPort: {{ int .grpcPort }}}
- {name: http, containerPort: {{ int .httpPort }}}
{{- end }}

{{- define "trunkline.container" -}}
{{- $image := .root.Values.image -}}
{{- $repository := list (trimSuffix "/" $image.registry) .image | compact | join "/" -}}
image: {{ .role.image | default (printf "%s:%s" $repository ($image.tag | default .root.Chart.AppVersion)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
command: [trunkline]
terminationMessagePolicy: FallbackToLogsOnError
ports: {{- include "trunkline.ports" . | nindent 2 }}
{{- with include "trunkline.expand" (list . "envFrom") }}
envFrom: {{- nindent 2 . }}
{{- end }}
securityContext: {{- include "trunkline.securityContext" . | nindent 2 }}
readinessProbe:
  httpGet: {path: /health, port: http, scheme: {{ .scheme }}}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 3
livenessProbe:
  httpGet: {path: /live, port: http, scheme: {{ .scheme }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/* Values go through toJson, because Helm would otherwise print 2000000 as 2e+06. */}}
{{- define "trunkline.args" -}}
- {{ printf "--host=%s" .root.Values.listenAddress | quote }}
- --grpc-port={{ int .grpcPort }}
- --port={{ int .httpPort }}
- --drain-seconds={{ int .role.drainSeconds }}
- --log-format={{ .root.Values.logFormat }}
{{- if .root.Values.monitoring.vllmMetrics }}
- --vllm-metrics
{{- end }}
{{- if .root.Values.security.workerSecret }}
- --worker-secret-file=/secrets/worker/worker-secret
{{- end }}
{{- range $key, $value := .role.options }}
{{- if kindIs "slice" $value }}
{{- range $value }}
- {{ printf "--%s=%s" (kebabcase $key) . | quote }}
{{- end }}
{{- else if kindIs "map" $value }}
- {{ printf "--%s=%s" (kebabcase $key) (toJson $value) | quote }}
{{- else }}
- --{{ kebabcase $key }}={{ toJson $value | trimAll "\"" }}
{{- end }}
{{- end }}
{{- range .role.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* The user's variables replace the chart's own in `.env`, because a duplicate name fails a server-side apply. */}}
{{- define "trunkline.env" -}}
{{- $chart := append .env (dict "name" "HOME" "value" "/tmp") -}}
{{- with .root.Values.tracing.otlpEndpoint -}}
{{- $chart = append $chart (dict "name" "OTEL_EXPORTER_OTLP_ENDPOINT" "value" .) -}}
{{- end -}}
{{- $own := list -}}
{{- range .role.env }}{{ $own = append $own .name }}{{ end -}}
{{- $kept := list -}}
{{- range $chart }}{{ if not (has .name $own) }}{{ $kept = append $kept . }}{{ end }}{{ end -}}
{{- concat $kept .role.env | toYaml -}}
{{- end }}

{{/*
In the next two templates, `.volumes` lists the role's own as {name, mountPath, source}, and `.secrets` maps a folder
under /secrets to a Secret's name, which may be empty.
*/}}
{{- define "trunkline.mounts" -}}
{{- range .volumes -}}
- {{ pick . "name" "mountPath" | toJson }}
{{ end -}}
- {name: tmp, mountPath: /tmp}
{{- range $folder, $secret := .secrets }}
{{- if $secret }}
- {name: secret-{{ $folder }}, mountPath: /secrets/{{ $folder }}, readOnly: true}
{{- end }}
{{- end }}
{{- with include "trunkline.expand" (list . "extraVolumeMounts") }}
{{ . }}
{{- end }}
{{- end }}

{{- define "trunkline.volumes" -}}
{{- range .volumes -}}
- {{ merge (pick . "name") .source | toJson }}
{{ end -}}
- {name: tmp, emptyDir: {}}
{{- range $folder, $secret := .secrets }}
{{- if $secret }}
- {name: secret-{{ $folder }}, secret: {secretName: {{ quote $secret }}, defaultMode: 288}}  # 0440
{{- end }}
{{- end }}
{{- with include "trunkline.expand" (list . "extraVolumes") }}
{{ . }}
{{- end }}
{{- end }}

{{- define "trunkline.disruptionBudget" -}}
{{- if .role.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "trunkline.metadata" (list .root .suffix .selector) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .role.disruptionBudget.maxUnavailable }}
  # Without this, a worker that cannot load or a router with no workers would block a node from draining.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- .selector | nindent 6 }}
{{- end }}
{{- end }}
