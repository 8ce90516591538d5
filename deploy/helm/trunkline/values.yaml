# values.schema.json refuses any key that is not described here. docs/operations.md is the manual.

# Replaces the prefix of every object's name, and so names the Service that clients use.
fullnameOverride: ""
# What the servers bind inside their pods. Use "::" in an IPv6 cluster.
listenAddress: 0.0.0.0
# json or text
logFormat: json

image:
  # Where you pushed trunkline-router, trunkline-worker-cuda and trunkline-worker-cpu.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

ports:
  routerGrpc: 50051
  routerHttp: 8000
  workerGrpc: 50061
  workerHttp: 8100

service:
  type: ClusterIP
  annotations: {}

serviceAccount:
  # An existing account to use. Default: the chart makes one, with no permissions.
  name: ""
  annotations: {}

# Set the three ids to null where the platform assigns them.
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
  # A whole reference, in place of the one made from `image`.
  image: ""
  drainSeconds: 25
  # Flags of `trunkline router`: routingPolicy, schedulingPolicy, maxQueuedTokens, maxQueueSeconds and
  # maxConnectionAgeSeconds.
  options: {}
  # By tenant's name, or "*" for all others: {weight, tokensPerMinute}.
  tenants: {}
  extraArgs: []
  env: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 4Gi}
  # A HorizontalPodAutoscaler, in place of `replicas`.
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

# The one group of workers or, with `workerGroups`, what each group starts from.
worker:
  # A Hugging Face id, or a folder or file under /models. Empty, if there is a modelRepository.
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # One-shot models that share the worker, and a Triton repository under /models.
  extraModels: []
  modelRepository: ""
  # The name that clients use. Default: `model`.
  servedModelName: ""
  # interactive or batch
  pool: interactive
  # cuda or cpu. It also chooses the image and the default resources.
  device: cuda
  replicas: 1
  # The pods that one worker's ranks are spread over. Above 1, the group is a StatefulSet that holds one worker.
  nodes: 1
  # The size of /dev/shm, which NCCL uses, in a pod with several ranks. What is used counts against its memory.
  sharedMemory: 2Gi
  image: ""
  drainSeconds: 25
  # How long a worker may take to download, load and compile before it is restarted.
  startupSeconds: 1800
  # Flags of `trunkline worker`: dtype, quantization, kvCacheDtype, speculative, kernels, gpuMemoryUtilization,
  # kvCacheTokens, maxModelLen, maxNumSeqs, maxNumBatchedTokens, itlP95, tensorParallelSize, pipelineParallelSize and
  # threads; and for one-shot models maxBatchSize, maxQueueDelayMicroseconds and instanceCount.
  options: {}
  extraArgs: []
  env: []
  # What is left out is filled in: for cuda, requests of 4 CPUs and 16Gi, and one nvidia.com/gpu unless the limits name
  # a card; for cpu, limits equal to the requests, or else 2 CPUs and 4Gi. Those defaults are for each rank in the pod.
  resources: {}
  # A volume source, such as {persistentVolumeClaim: {claimName: models}}, mounted at /models. Downloads go there too.
  # Default: an emptyDir.
  modelVolume: {}
  # The same for compiled kernels, at /cache.
  cacheVolume: {}
  # A Secret with the key `token`.
  hubTokenSecret: ""
  # These need no spare GPU. A group of one is then down during a rollout, unless it has maxSurge 1 and maxUnavailable 0.
  rollout:
    maxSurge: 0
    maxUnavailable: 1
  # A KEDA ScaledObject, in place of `replicas`. It needs monitoring.prometheusUrl, and the labels that the chart's
  # ServiceMonitors add: without them its queries are empty, and the group stays at minReplicas.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # For each worker: tokens that wait in the routers, and sequences in its batch.
    targetQueuedTokens: 20000
    targetRunningSequences: 48
    scaleDownDelaySeconds: 600
    # Windows with a higher minimum: {start, end, timezone, replicas}, where start and end are cron expressions.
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

# One Deployment for each entry, by name. An entry has the keys of `worker`, and each replaces the value there, except
# that options, rollout, autoscaling and disruptionBudget are merged key by key.
workerGroups: {}

# Names of Secrets that you make. Servers read them when they start.
security:
  # With the key `api-keys`.
  apiKeysSecret: ""
  # With tls.crt and tls.key, for both of the router's ports.
  tlsSecret: ""
  # With the key `worker-secret`, which routers present to workers.
  workerSecret: ""
  # Between routers and workers. Both Secrets have tls.crt, tls.key and ca.crt.
  mutualTls:
    enabled: false
    routerCertSecret: ""
    workerCertSecret: ""
    # The name in the workers' certificate.
    workerName: trunkline-worker

# Only this release's routers may reach a worker's gRPC port. The lists hold NetworkPolicy peers.
networkPolicy:
  enabled: true
  # Who may reach the routers. Default: anyone.
  clientsFrom: []
  # Who may scrape. Default: anyone for workers, and the clients for routers.
  metricsFrom: []

tracing:
  # Where to send spans. Default: nowhere. Other OTEL_* settings go in router.env and worker.env.
  otlpEndpoint: ""

monitoring:
  # The Prometheus that KEDA asks.
  prometheusUrl: ""
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
    # How Prometheus checks the routers' certificate. Needed with security.tlsSecret.
    tlsConfig: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap, for Grafana's sidecar to find by its labels.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
