image:
  # The images are REPOSITORY-gateway, -tokenizer, -worker-cpu and -worker-cuda.
  repository: tokenloom
  tag: "" # Empty: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

# Each model gets a Deployment of workers, and may set any key of `worker` for itself.
models:
  - source: openai-community/gpt2 # A hub id or ID:TAG, or a path on a mounted volume.
    # name: gpt2                # What requests call it. The default is the source.
    # revision: 607a30d         # Pin a commit, or pods that start later may get other weights.
    # previous: ID@REVISION     # What it is replacing. `helm upgrade` finds this by itself.
    # adapters:                 # LoRA adapters, by the name that requests call each.
    #   support: ID@REVISION    # Or a path on a mounted volume.

# Every role also takes imageTag, nodeSelector, tolerations, affinity, topologySpreadConstraints,
# priorityClassName, runtimeClassName, podLabels, podAnnotations and strategy.
worker:
  replicas: 1 # Unless autoscaling is enabled.
  gpus: 0 # 1 runs the CUDA image on a GPU.
  args: [] # More flags, such as --precision=bfloat16.
  drainSeconds: 120 # Keep it above the longest answer.
  startupSeconds: 1800 # To download and load the model.
  resources: # The limits set the number of threads and the size of the KV cache.
    requests: {cpu: 2, memory: 4Gi}
    limits: {cpu: 2, memory: 4Gi}
  minReplicas: 1
  maxReplicas: 4
  targetRequests: 16 # Waiting plus running, for each worker.

gateway:
  replicas: 2
  processes: 1 # In each pod.
  args: []
  drainSeconds: 120
  # Callers reconnect this often, with no harm to open calls, and so reach new gateways.
  maxConnectionSeconds: 60
  resources: # For one process, which can use little more than one core.
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 3Gi} # With room for the child processes that check JSON schemas.

tokenizer:
  replicas: 2
  args: []
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}

service:
  type: ClusterIP
  grpcPort: 50051
  httpPort: 8000 # The OpenAI-style API. 0 turns it off.
  annotations: {}

# Bundled, unless url or existingSecret names an outside one.
redis:
  url: ""
  existingSecret: "" # With the key `url`.
  image: redis:8.2.1-alpine
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}

# Where downloads and compiled GPU kernels are kept.
# With neither a size nor a claim, each pod has its own for its lifetime.
modelCache:
  size: "" # Such as 100Gi: makes a claim that all tokenizer and model workers share.
  storageClass: ""
  accessModes: [ReadWriteMany]
  existingClaim: ""

# A volume for the KV blocks of prompts that have been read, which all model workers share.
prefixCache:
  gibibytes: 0 # Such as 200: makes a claim of that size, and fills nine tenths of it. 0: none.
  storageClass: ""
  accessModes: [ReadWriteMany]
  existingClaim: "" # To use in place of a new one.

hub:
  token: ""
  existingSecret: "" # With the key `token`.

# With neither, callers need no key.
apiKeys:
  keys: [] # Each a key, or a key and its concurrency limit after a space.
  existingSecret: "" # With the key `api-keys`, a key on each line.

tls:
  existingSecret: "" # With tls.crt and tls.key: the public ports then use TLS.
  requireClientCertificate: false # Signed by the Secret's ca.crt.

internal:
  # With the keys `internal-secret` and, for the bundled Redis, `redis-password` (letters and
  # digits). Empty: they are generated once. Set it if the chart is rendered without a cluster.
  existingSecret: ""
  tlsSecret: "" # With tls.crt, tls.key and ca.crt: the roles then use mutual TLS.
  tlsName: tokenloom # A DNS name in that certificate.

networkPolicy:
  enabled: true
  callers: [] # NetworkPolicy peers that may reach the public ports. Empty: any.
  scrapers: [] # Likewise for the metrics.

autoscaling:
  enabled: false # Needs KEDA, and a Prometheus that scrapes the pods.
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090
  selector: "" # PromQL matchers for this release's series. Empty: the ServiceMonitor's.
  authenticationRef: "" # A KEDA TriggerAuthentication for that Prometheus.
  triggerMetadata: {} # More settings of the trigger, such as authModes.
  scaleDownSeconds: 300

monitoring:
  serviceMonitor: false # This and the alerts need the Prometheus Operator.
  alerts: false
  dashboard: false # A ConfigMap for Grafana's sidecar.
  labels: {} # For those three, such as release: kube-prometheus-stack.
  interval: 15s
  otlpEndpoint: "" # Such as http://otel-collector.monitoring.svc:4317.
  traceRatio: 0.05 # Of the requests whose caller has not decided.

logLevel: info
listenAddress: 0.0.0.0 # "::" in an IPv6 cluster.
extraEnv: [] # For every role.
extraVolumes: []
extraVolumeMounts: []
