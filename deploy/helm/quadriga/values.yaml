# See docs/operator/kubernetes.md. No value is a secret: secrets are named, and made outside the chart.

images:
  # The prefix of the default image names, as in registry.example.com/ml.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Secrets made from the folders of `quadriga secure`.
credentials:
  coordinator: quadriga-coordinator
  worker: quadriga-worker
  # Read by the Prometheus operator.
  viewer: quadriga-viewer

database:
  # A Secret that holds PostgreSQL's URL. Empty: SQLite on a claim, for one coordinator.
  secret: quadriga-database
  key: url
  sqlite: {size: 20Gi, storageClass: ""}

# One of these. Default: a new ReadWriteMany claim, which outlives the release.
checkpoints:
  # gs://BUCKET/PREFIX or s3://BUCKET/PREFIX
  bucket: ""
  existingClaim: ""
  newClaim: {size: 1Ti, storageClass: ""}

# The pods' identity, through which a cloud grants access to a bucket.
serviceAccount:
  annotations: {}

coordinator:
  # One leads, and the others stand by.
  replicas: 2
  # Each coordinator has a Service of its own.
  service: {type: ClusterIP, annotations: {}}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # It also takes the shared keys that are listed below. Fair shares and quotas are set as in
  #   extraArgs: [--half-life-hours, 72, --quota, 64]

# Each pool has a name and one of:
#   gpus: 8                           nvidia.com/gpu in each pod
#   tpu: {accelerator: tpu-v6e-slice, topology: 4x4, chipsPerHost: 4}
#   cpuDevices: 4                     devices, and cores requested, in each pod
# It may have:
#   replicas: 1                       pods, or for TPUs, slices
#   labels: {}                        for jobs' resources.labels, beside pool=NAME
#   jobSecrets: {}                    as in {HF_TOKEN: {name: huggingface, key: token}}
#   graceSeconds: 120                 how long trainers get to save when the pod is terminated
#   sharedMemory: 8Gi                 the limit of /dev/shm
#   updateStrategy: OnDelete          or RollingUpdate, which restarts a gang once for each pod
# Pools and the coordinator may have:
#   image                             in full. Default: REGISTRY/quadriga-coordinator:TAG, or
#                                     REGISTRY/quadriga-worker-cuda:TAG, -tpu or -cpu
#   extraArgs                         more options of `quadriga worker` or `quadriga coordinator`
#   env, envFrom, resources, volumes, volumeMounts, securityContext, podAnnotations,
#   nodeSelector, tolerations, priorityClassName, runtimeClassName     as in Kubernetes
pools:
  - name: gpu
    gpus: 1

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the coordinators. Empty: anyone, with a token.
  clients: []
  # Peers that may scrape, also if they are not among the clients. Empty: anyone may scrape
  # workers, and only clients the coordinators.
  scrapers: []

monitoring:
  # ServiceMonitors and a PrometheusRule. They need the Prometheus operator.
  prometheus: {enabled: false, labels: {}, interval: 15s}
  # A ConfigMap of dashboards, for Grafana's sidecar.
  grafana: {enabled: false, labels: {grafana_dashboard: "1"}}
