hub: { token: not-a-real-token }
gateway:
  args: [--max-streams, 100]
  env: [{ name: TOKENWIRE_KEEP_ALIVE, value: "5" }]
  autoscaling: { enabled: true }
engine:
  kind: tokenwire
  gpus: 2
  args: [--max-model-len, 1048576]
  cache: { existingClaim: models }
  runtimeClassName: nvidia
  autoscaling: { enabled: true, prometheusUrl: "http://prometheus:9090", targetRatio: 0.7 }
conversations: { store: "redis://valkey:6379" }
training: { enabled: true, existingClaim: checkpoints }
networkPolicy:
  alsoAllow: [{ namespaceSelector: { matchLabels: { name: monitoring } } }]
ingress: { enabled: true, className: nginx, tlsSecret: tls }
httpRoute: { enabled: true, parentRefs: [{ name: edge }], hostnames: [tokenwire.example.com] }
monitoring: { serviceMonitor: true, alerts: true, dashboard: true, labels: { release: metrics } }
