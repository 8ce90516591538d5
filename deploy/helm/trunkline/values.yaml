# values.schema.json rejects any key that is not described here. See docs/helm.md for the manual.

# Replaces the prefix of every object's name. It is also the name of the Service that clients use.
fullnameOverride: ""
# The address that the servers bind inside their pods. Use "::" in an IPv6 cluster.
listenAddress: 0.0.0.0
# json or text
logFormat: json
# Labels for every object and pod. They never become part of a selector. Changing them restarts the pods.
commonLabels: {}
# More objects to install, each a map or a string of YAML. Helm templates in them are expanded.
extraObjects: []

image:
  # The registry to which you pushed trunkline-router, trunkline-worker-cuda and trunkline-worker-cpu.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of image pull Secrets.
  pullSecrets: []

ports:
  routerGrpc: 50051
  routerHttp: 8000
  workerGrpc: 50061
  workerHttp: 8100

service:
  type: ClusterIP
  annotations: {}

# Publishes the HTTP APIs with an Ingress.
ingress:
  enabled: false
  className: ""
  # They are merged over the chart's own, which tell ingress-nginx the protocol, and to allow long streams.
  annotations: {}
  labels: {}
  # A list of {host, paths: [{path, pathType}]}. Without `paths`, a host gets the APIs, and not /metrics or the probes.
  hosts: []
  # A list of {hosts, secretName}.
  tls: []
  # Allows a path that matches /metrics, such as "/". Anyone can then read the metrics.
  exposeMetrics: false

# Publishes the gRPC port with an Ingress, through a Service of its own. A host's default path is "/".
grpcIngress:
  enabled: false
  className: ""
  annotations: {}
  labels: {}
  hosts: []
  tls: []
  # For controllers that read the backend's protocol from the Service. The chart sets Traefik's annotation.
  serviceAnnotations: {}

# Publishes the HTTP APIs with a Gateway API HTTPRoute.
httpRoute:
  enabled: false
  annotations: {}
  labels: {}
  # A list of {name, namespace, sectionName}.
  parentRefs: []
  hostnames: []
  # Rules without their backendRefs. Default: one rule. A rule without `matches` gets the APIs, and not /metrics or the
  # probes. A rule without `timeouts` has no time limit, and one with `timeouts: {}` has the gateway's default.
  rules: []
  # Allows a match or a rewrite that reaches /metrics, such as "/". Anyone can then read the metrics.
  exposeMetrics: false

# Publishes the gRPC port with a GRPCRoute. It needs other hostnames or another listener than httpRoute.
grpcRoute:
  enabled: false
  annotations: {}
  labels: {}
  parentRefs: []
  hostnames: []
  # Rules without their backendRefs. Default: one rule, which matches every call.
  rules: []

# Tells a gateway how to verify the routers' certificate. It is created only with security.tlsSecret and a route.
backendTLSPolicy:
  enabled: true
  # The policy's `validation`: a hostname, and either caCertificateRefs or wellKnownCACertificates.
  validation: {}

serviceAccount:
  # An existing ServiceAccount to use. Default: the chart creates one, with no permissions.
  name: ""
  annotations: {}

# Set runAsUser, runAsGroup and fsGroup to null on platforms that assign them, such as OpenShift.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

router:
  replicas: 2
  # A full image reference, which overrides the one built from the top-level `image`.
  image: ""
  # How long requests in flight get to finish when a pod shuts down.
  drainSeconds: 25
  # Flags of `trunkline router`: routingPolicy, schedulingPolicy, maxQueuedTokens, maxQueueSeconds,
  # maxConnectionAgeSeconds, maxConnections, maxInflightMib, maxMessageMib, allowRuntimeLoraUpdating, and the lists
  # loraAdmin and allowedMediaDomains.
  options: {}
  # Maps a tenant's name, or "*" for all other tenants, to {weight, tokensPerMinute}.
  tenants: {}
  extraArgs: []
  env: []
  # Helm templates in the next five lists are expanded.
  # A list of {secretRef} or {configMapRef}. A variable in `env`, or one that the chart sets, takes precedence.
  envFrom: []
  # Containers that run to completion before the server starts. One without a securityContext gets the server's.
  initContainers: []
  # Containers that start before the init containers, and stop after the server has drained.
  sidecars: []
  extraVolumes: []
  # Mounts for the server's container.
  extraVolumeMounts: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 4Gi}
  # Creates a HorizontalPodAutoscaler, which overrides `replicas`.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    targetCpuPercent: 60
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# The settings of the workers. If `workerGroups` is set, these are the defaults for every group.
worker:
  # A Hugging Face model id, or a folder or file under /models. It may be empty if modelRepository is set.
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # The branch, tag or commit of `model` on Hugging Face. With a commit, pods that start later get the same files.
  # Default: main.
  revision: ""
  # More one-shot (non-generative) models for the same worker, such as embedding and reranking models. With
  # options.maxLoadedModels, they may be language models too.
  extraModels: []
  # A Triton model repository under /models.
  modelRepository: ""
  # The name that clients use. Default: `model`.
  servedModelName: ""
  # interactive or batch. Workers in the batch pool serve only batch requests.
  pool: interactive
  # cuda or cpu. It also chooses the image and the default resources.
  device: cuda
  replicas: 1
  # The number of pods that one worker's tensor- and pipeline-parallel ranks are spread over. Above 1, the group is a
  # StatefulSet that runs a single worker.
  nodes: 1
  # The size of /dev/shm, which NCCL uses in a pod with several ranks. Its use counts against the pod's memory limit.
  sharedMemory: 2Gi
  image: ""
  # How long requests in flight get to finish when a pod shuts down.
  drainSeconds: 25
  # How long a worker may take to download, load and compile before it is restarted.
  startupSeconds: 1800
  # Flags of `trunkline worker`: dtype, quantization, kvCacheDtype, speculative, kernels, gpuMemoryUtilization,
  # kvCacheTokens, maxModelLen, maxNumSeqs, maxNumBatchedTokens, itlP95, tensorParallelSize, pipelineParallelSize and
  # threads; and for one-shot models maxBatchSize, maxQueueDelayMicroseconds and instanceCount. For modelRepository:
  # modelControlMode, loadModel (a list), repositoryPollSecs, exitOnError, allowPythonBackend and
  # pythonBackendTimeoutSeconds. For LoRA: enableLora, loraModules (a list of NAME=PATH), loraDir (a folder under
  # /models), maxLoras, maxLoraRank and maxCpuLoras. For models on demand: maxLoadedModels. For KV offloading, in GiB:
  # kvOffloadingSize, and kvOffloadingDiskSize with kvOffloadingVolume. For images in chats: languageModelOnly,
  # mmProcessorCacheGb, and the maps limitMmPerPrompt and mmProcessorKwargs.
  options: {}
  extraArgs: []
  env: []
  # The next five are as in `router`. Their templates can also read the group's settings, as in {{ .Worker.model }}.
  # Containers can mount the chart's volumes `models`, `cache` and `tmp`.
  envFrom: []
  initContainers: []
  sidecars: []
  extraVolumes: []
  extraVolumeMounts: []
  # Anything left out gets a default, which is multiplied by the number of ranks in the pod.
  # cuda: requests of 4 CPUs and 16Gi, and one nvidia.com/gpu unless the limits name a GPU resource.
  # cpu: limits equal to the requests, or 2 CPUs and 4Gi if there are no requests.
  # options.kvOffloadingSize is added to the default memory, but not to a size that you give.
  resources: {}
  # A volume source, such as {persistentVolumeClaim: {claimName: models}}, mounted at /models. Downloads go there too.
  # Default: an emptyDir.
  modelVolume: {}
  # A volume source for compiled kernels, mounted at /cache. Default: an emptyDir.
  cacheVolume: {}
  # A volume source for the KV cache's disk tier, mounted at /kv-cache. Pods that share it reuse each other's prefixes.
  # Default: no disk tier.
  kvOffloadingVolume: {}
  # The name of a Secret whose key `token` holds a Hugging Face token.
  hubTokenSecret: ""
  # These defaults need no spare GPU, but a group with one replica is down during a rollout. To avoid that, set
  # maxSurge: 1 and maxUnavailable: 0.
  rollout:
    maxSurge: 0
    maxUnavailable: 1
  # Creates a KEDA ScaledObject, which overrides `replicas`. It needs monitoring.prometheusUrl and the labels that the
  # chart's ServiceMonitors add. Without those labels its queries return nothing, and the group stays at minReplicas.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # Targets per worker: the tokens queued in the routers, and the sequences in the running batch.
    targetQueuedTokens: 20000
    targetRunningSequences: 48
    scaleDownDelaySeconds: 600
    # Time windows with a higher minimum: {start, end, timezone, replicas}, where start and end are cron expressions.
    schedule: []
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  runtimeClassName: ""
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Maps a group's name to its settings, and creates one Deployment per group. A group takes the same keys as `worker`.
# Each key replaces the default there, except options, rollout, autoscaling and disruptionBudget, which are merged.
workerGroups: {}

# The names of Secrets that you create. Servers read them only at start-up.
security:
  # Its key `api-keys` holds the API keys that clients must present.
  apiKeysSecret: ""
  # Its tls.crt and tls.key enable TLS on the router's gRPC and HTTP ports.
  tlsSecret: ""
  # Its key `worker-secret` holds the secret that routers present to workers.
  workerSecret: ""
  # Mutual TLS between routers and workers. Both Secrets need tls.crt, tls.key and ca.crt.
  mutualTls:
    enabled: false
    routerCertSecret: ""
    workerCertSecret: ""
    # The name in the workers' certificate.
    workerName: trunkline-worker

# Only this release's routers may reach a worker's gRPC port. The lists hold NetworkPolicy peers.
networkPolicy:
  enabled: true
  # Who may reach the routers, including any ingress controller or gateway. Default: anyone.
  clientsFrom: []
  # Who may scrape metrics. Default: anyone for workers, and the clients for routers.
  metricsFrom: []

tracing:
  # The OTLP endpoint for spans. Default: tracing is off. Other OTEL_* settings go in router.env and worker.env.
  otlpEndpoint: ""

monitoring:
  # The Prometheus server that KEDA queries.
  prometheusUrl: ""
  # Also reports metrics under vLLM's names, for dashboards, autoscalers and gateways that were set up for vLLM.
  vllmMetrics: false
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
    # How Prometheus verifies the routers' certificate. Required with security.tlsSecret.
    tlsConfig: {}
  prometheusRule:
    enabled: false
    labels: {}
  # Creates a ConfigMap with the dashboard, which Grafana's sidecar finds by these labels.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
