# The Hub name that the engines load. Gateways learn it from them.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Its branch, tag or commit on the Hub. Empty: main.
revision: ""
# Lets engines and gateways run the Python code that the model ships.
trustRemoteCode: false

# Several models, in place of the one above. Each entry has engines of its own.
# An entry for `model` above, with no servedName, keeps that model's running engines, and takes
# `revision` and `trustRemoteCode` from above unless it has its own. No other entry does.
models: []
#  - model: Qwen/Qwen3-8B     # The Hub name, or with `kind: none` the name that its upstreams serve.
#    servedName: qwen         # What clients give as `model`. Default: the line above.
#    revision: main
#    trustRemoteCode: false
#    chatTemplate: /templates/qwen.jinja   # A file in the gateways: see gateway.extraVolumes.
#    replyFormat: hermes      # These three are the gateway's options of the same names.
#    tokenizer: Qwen/Qwen3-8B
#    conversationNamespace: ""
#    engine: { replicas: 2 }  # Any of `engine` below. Maps merge, lists replace, and null removes.

imagePullSecrets: []

auth:
  # A Secret whose `api-key` holds the clients' keys, with commas between them.
  # Empty: one key is generated at install, and kept across upgrades.
  existingSecret: ""
  # Mounts `api-key` as a file, so that a change needs no restart. It then has one key to a line,
  # and a comma is part of a key.
  reload: false
  # A Secret whose `engine-key` is the key that gateways send to engines. Empty: generated too.
  existingEngineSecret: ""

# Teams, with their keys, models and quotas. See docs/teams.md. Gateways follow changes with no restart.
teams:
  # A Secret whose `teams.toml` is the file.
  existingSecret: ""
  # Or its tables, such as `research: { keys: ["sha256:..."], tokens_per_minute: 100000 }`.
  definitions: {}

hub:
  # For a gated model: a Secret whose `token` is a Hugging Face token, or the token itself.
  existingSecret: ""
  token: ""

# Seconds for a pod to leave its Service, and then for its streams to finish.
# The grace period is their sum, plus ten.
shutdown:
  preStopSeconds: 5
  drainSeconds: 60

gateway:
  # Build the Dockerfile's `gateway` target, and push it where the cluster can pull it.
  image: tokenwire:0.1.0
  replicas: 2
  # More options of `tokenwire serve`, such as ["--max-hold", "0"], and more variables.
  # In `args`, as in any pod, $(NAME) is one of the container's variables, and $$ is $.
  args: []
  env: []
  resources:
    requests: { cpu: "1", memory: 1Gi }
    limits: { memory: 3Gi }
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  podLabels: {}
  affinity: {}
  priorityClassName: ""
  # `name` alone uses an account that exists. `automount` gives the pod the account's token.
  serviceAccount: { create: false, name: "", annotations: {}, automount: false }
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  autoscaling:
    enabled: false
    maxReplicas: 10
    cpuPercent: 60

# With `models`, the defaults of each entry's `engine`.
engine:
  # vllm: stock `vllm serve`. tokenwire: the Dockerfile's `engine` target, which costs less CPU.
  # none: no engine pods; give `upstreams`.
  kind: vllm
  upstreams: []
  images:
    vllm: vllm/vllm-openai:v0.36.0
    tokenwire: tokenwire-engine:0.1.0
  replicas: 1
  # GPUs for each pod. The model is split over them by tensor parallelism.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # The address that engines listen on. Empty: all of the pod's, of both IP families.
  host: ""
  # vLLM's own options, such as ["--max-model-len", "32768"].
  args: []
  env: []
  resources:
    requests: { cpu: "4", memory: 16Gi }
  # How long a model may take to download and load.
  startupMinutes: 30
  # How long an engine's core may be silent before its pod is restarted. Gateways leave it much
  # sooner. A paused core answers, except while it loads new weights: allow for the longest load.
  hungMinutes: 5
  sharedMemory: 8Gi
  cache:
    # Empty: each pod downloads the model to its node's disk.
    existingClaim: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  podAnnotations: {}
  podLabels: {}
  affinity: {}
  priorityClassName: ""
  serviceAccount: { create: false, name: "", annotations: {}, automount: false }
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  service: { annotations: {} }
  # Adds engines when the histories in use outgrow their KV caches. `replicas` is then the fewest.
  # It needs KEDA, and a Prometheus that reads the gateways as monitoring.serviceMonitor does.
  autoscaling:
    enabled: false
    prometheusUrl: ""
    maxReplicas: 4
    # The working set over the caches' capacity that it aims at.
    targetRatio: 0.8
    # How long fewer engines must have been enough before one is removed. At most 60.
    scaleDownMinutes: 30
    # More fields of KEDA's Prometheus trigger, such as `authenticationRef` and `metadata.authModes`.
    trigger: {}

conversations:
  # Your own Valkey or Redis, for conversations, stored responses and threads: its URL, or a Secret
  # whose `url` holds one with a password. Either replaces the chart's Valkey.
  store: ""
  existingSecret: ""

# Lets a trainer load new weights through the gateways. See docs/training.md.
training:
  # Gives gateways an admin key, and turns on the engines' control routes. Stock vLLM asks for no key
  # on those, so it needs networkPolicy.enabled.
  enabled: false
  # A Secret whose `admin-key` is the trainer's key. Empty: one is generated, and kept across upgrades.
  existingSecret: ""
  # A volume that the trainer writes checkpoints to. Engines read it at /checkpoints.
  existingClaim: ""

# The store that several gateways share. A single gateway uses its own memory instead.
# It is one pod that writes nothing to disk, so its restart loses what it holds.
valkey:
  # false, with no other store: several gateways keep nothing.
  enabled: true
  image: valkey/valkey:9.1-alpine
  # Its `maxmemory`. The pod's memory request and limit are half as much again, plus 256 MiB.
  memoryMiB: 512
  cpu: 100m
  # A Secret whose `password` is its password.
  # Empty: the key of auth.existingEngineSecret if that is set, or else a generated one.
  existingSecret: ""
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  podLabels: {}
  affinity: {}
  priorityClassName: ""
  serviceAccount: { create: false, name: "", annotations: {}, automount: false }
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  service: { annotations: {} }

service:
  type: ClusterIP
  port: 80
  annotations: {}
  # PreferDualStack gives it an address of each family. Empty: the cluster's first family.
  ipFamilyPolicy: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach engines, and read any pod's metrics, such as a Prometheus.
  alsoAllow: []
  # More peers that may read the gateways' metrics, which name the engines, and with
  # monitoring.engines the engines' too.
  # Empty: none; or, with monitoring.serviceMonitor, any pod of the cluster.
  metricsFrom: []

ingress:
  enabled: false
  className: ""
  host: tokenwire.example.com
  tlsSecret: ""
  annotations: {}

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []

monitoring:
  serviceMonitor: false
  # Also a ServiceMonitor for each model's engines. Stock vLLM then needs networkPolicy.metricsFrom.
  engines: false
  alerts: false
  dashboard: false
  # Labels by which your Prometheus selects ServiceMonitors and rules.
  labels: {}
