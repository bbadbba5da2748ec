# Three models: the one that `model` names, one of another kind, and one that runs elsewhere.
model: org/first
revision: v1
models:
  - model: org/first
  - model: Org/Second_Model.v2
    servedName: second
    revision: v2
    trustRemoteCode: true
    chatTemplate: /templates/second.jinja
    replyFormat: hermes
    engine:
      kind: tokenwire
      replicas: 3
      gpus: 4
      args: [--max-model-len, 1048576]
      nodeSelector: { gpu: h200, zone: null }
      autoscaling: { maxReplicas: 8 }
      serviceAccount: { annotations: { role: second } }
  - model: org/third
    servedName: third
    engine: { kind: none, upstreams: ["http://third:8000"] }
teams:
  definitions:
    research: { keys: [research-key], tokens_per_minute: 1000000, weight: 0.5 }
gateway: &pod
  podLabels: { cost-centre: 4711 }
  podAnnotations: { sidecar.istio.io/inject: false }
  priorityClassName: serving
  serviceAccount: { create: true, annotations: { role: reader } }
  envFrom: [{ secretRef: { name: tracing } }]
  extraVolumes: [{ name: templates, configMap: { name: templates } }]
  extraVolumeMounts: [{ name: templates, mountPath: /templates }]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{ matchExpressions: [{ key: pool, operator: Exists }] }]
engine:
  <<: *pod
  args: [--enable-lora]
  nodeSelector: { gpu: h100, zone: a }
  autoscaling: { enabled: true, prometheusUrl: "http://prometheus:9090" }
  service: { annotations: { owner: 1 } }
valkey:
  <<: *pod
  service: { annotations: { owner: 1 } }
service: { annotations: { owner: 1 }, ipFamilyPolicy: PreferDualStack }
training: { enabled: true, existingClaim: checkpoints }
networkPolicy:
  metricsFrom: [{ namespaceSelector: { matchLabels: { name: monitoring } } }]
monitoring: { serviceMonitor: true, engines: true, alerts: true }
