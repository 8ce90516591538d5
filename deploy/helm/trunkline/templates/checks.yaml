{{- /* Rejects combinations of values that pass the schema but would fail or be ignored. It renders nothing. */}}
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
{{- fail "networkPolicy.clientsFrom would block Prometheus from scraping the routers: add Prometheus to networkPolicy.metricsFrom" }}
{{- end }}

{{- if and .Values.serviceAccount.name .Values.serviceAccount.annotations }}
{{- fail "serviceAccount.annotations apply only to the ServiceAccount that the chart creates: leave serviceAccount.name empty" }}
{{- end }}

{{- $ownLabels := printf "%s\n%s\ntrunkline-group: any" (include "trunkline.routerSelector" .) (include "trunkline.versionLabels" .) | fromYaml }}
{{- range $label, $_ := .Values.commonLabels }}
{{- if hasKey $ownLabels $label }}{{ fail (printf "commonLabels: the chart sets %s itself" $label) }}{{ end }}
{{- end }}

{{- $ports := .Values.ports }}
{{- if or (eq (int $ports.routerGrpc) (int $ports.routerHttp)) (eq (int $ports.workerGrpc) (int $ports.workerHttp)) }}
{{- fail "ports: the gRPC and HTTP ports of a router or a worker must differ" }}
{{- end }}

{{- if not (regexMatch "^[a-z][-a-z0-9]*$" (include "trunkline.name" .)) }}
{{- fail "the release name is used in Service names, so it must begin with a letter and contain no dot" }}
{{- end }}
{{- with .Values.router.autoscaling }}
{{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}{{ fail "router.autoscaling.minReplicas is above maxReplicas" }}{{ end }}
{{- end }}

{{- with .Values.router.options }}
{{- if and .allowRuntimeLoraUpdating (not $.Values.security.apiKeysSecret) }}
{{- fail "router.options.allowRuntimeLoraUpdating needs security.apiKeysSecret" }}
{{- end }}
{{- if and .loraAdmin (not .allowRuntimeLoraUpdating) }}{{ fail "router.options.loraAdmin needs allowRuntimeLoraUpdating" }}{{ end }}
{{- end }}

{{- $groups := include "trunkline.workerGroups" . | fromJson }}
{{- $models := dict }}
{{- $awake := dict }}
{{- range $group, $worker := $groups }}
{{- $served := $worker.servedModelName | default $worker.model }}
{{- if not (or $worker.model $worker.modelRepository) }}{{ fail (printf "worker group %s: set model or modelRepository" $group) }}{{ end }}
{{- if and (hasKey $models $served) (ne (get $models $served) $worker.model) }}
{{- fail (printf "worker group %s: a different group already serves another model as %s" $group $served) }}
{{- end }}
{{- $_ := set $models $served $worker.model }}
{{- if has (printf "%v %v" $worker.rollout.maxSurge $worker.rollout.maxUnavailable | replace "%" "") (list "0 0") }}
{{- fail (printf "worker group %s: rollout.maxSurge and maxUnavailable are both 0" $group) }}
{{- end }}
{{- $ranks := include "trunkline.numRanks" $worker | int }}
{{- if mod $ranks $worker.nodes }}{{ fail (printf "worker group %s: nodes must divide its %d ranks" $group $ranks) }}{{ end }}
{{- with $worker.options }}
  {{- if and (or .loraModules .loraDir) (not .enableLora) }}
  {{- fail (printf "worker group %s: options.loraModules and loraDir need enableLora" $group) }}
  {{- end }}
  {{- if and .kvOffloadingDiskSize (not $worker.kvOffloadingVolume) }}
  {{- fail (printf "worker group %s: options.kvOffloadingDiskSize needs kvOffloadingVolume" $group) }}
  {{- end }}
  {{- if and .maxLoadedModels (gt $ranks 1) }}
  {{- fail (printf "worker group %s: options.maxLoadedModels does not work with tensor or pipeline parallelism" $group) }}
  {{- end }}
{{- end }}
{{- if gt (int $worker.nodes) 1 }}
  {{- if or $worker.autoscaling.enabled (gt (int $worker.replicas) 1) }}
  {{- fail (printf "worker group %s: a group with several nodes runs a single worker, so it cannot have more replicas or autoscale; add more groups instead" $group) }}
  {{- end }}
  {{- if gt (len (printf "%s-worker-%s" (include "trunkline.name" $) $group)) 52 }}
  {{- fail (printf "worker group %s: its name and the release name together are too long for a StatefulSet" $group) }}
  {{- end }}
{{- end }}
{{- with $worker.autoscaling }}{{ if or (not .enabled) .schedule (int .minReplicas) }}{{ $_ := set $awake $served true }}{{ end }}{{ end }}
{{- end }}

{{- range $group, $worker := $groups }}
{{- $scaling := $worker.autoscaling }}
{{- $problem := "" }}
{{- if not $scaling.enabled }}
  {{- if $scaling.schedule }}{{ $problem = "schedule needs autoscaling.enabled" }}{{ end }}
{{- else if not $.Values.monitoring.prometheusUrl }}
  {{- $problem = "enabled needs monitoring.prometheusUrl" }}
{{- else if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
  {{- $problem = "minReplicas is above maxReplicas" }}
{{- else if and (eq (int $scaling.minReplicas) 0) (or (eq $worker.pool "interactive") (not (get $awake ($worker.servedModelName | default $worker.model)))) (not $scaling.schedule) }}
  {{- $problem = "minReplicas 0 needs a schedule: requests for a model with no worker fail instead of queueing, so the group would never scale up" }}
{{- end }}
{{- range $scaling.schedule }}
  {{- if eq .start .end }}{{ $problem = "schedule has a window whose start and end are the same" }}{{ end }}
  {{- if gt (int .replicas) (int $scaling.maxReplicas) }}{{ $problem = "schedule has replicas above maxReplicas" }}{{ end }}
{{- end }}
{{- with $problem }}{{ fail (printf "worker group %s: autoscaling.%s" $group .) }}{{ end }}
{{- end }}
