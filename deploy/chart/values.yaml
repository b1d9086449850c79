# sidecar: each pod is a gateway, with Envoy in front and kvatlas beside it.
# standalone: kvatlas alone, for a router that calls its API or a gateway that calls its picker.
mode: sidecar
replicas: 2
# For a cluster whose pods have IPv6 addresses first.
ipv6: false

image:
  repository: kvatlas
  # By default the chart's appVersion.
  tag: ""
  pullSecrets: []

# Which pods are workers. With none of the first three, workers come from `settings` or the API.
discovery:
  selector: ""
  pool: ""
  # llm-d or aibrix.
  preset: ""
  # By default the release's.
  namespace: ""

# Any other setting of `kvatlas serve`, by its key in the configuration file. It takes no [[workers]].
settings:
  memory_limit: 512MiB

# Such as HF_TOKEN for a gated tokenizer.
env: []
volumes: []
volumeMounts: []

# A Secret whose key `token` is the API's bearer token. By default one is made at installation.
tokenSecret: ""
# A Secret whose key `url` leads to a Valkey or Redis, through which the replicas share leases.
storeSecret: ""

picker:
  # In standalone mode: a kubernetes.io/tls Secret, for a gateway that checks its picker's certificate.
  tlsSecret: ""
  # In standalone mode: how long the requests of a pod that is leaving may go on.
  drainSeconds: 600

# Room for `memory_limit`, the bodies under way and a tokenizer.
resources:
  requests: { cpu: 250m, memory: 256Mi }
  limits: { memory: 1536Mi }

envoy:
  image: docker.io/envoyproxy/envoy:distroless-v1.40.2
  concurrency: 2
  # Envoy ends its requests at SIGTERM, so a pod that is leaving waits this long first.
  drainSeconds: 60
  resources:
    requests: { cpu: 250m, memory: 128Mi }
    limits: { memory: 512Mi }
  serviceType: ClusterIP

# Who may connect, as NetworkPolicy peers. An empty list means everybody.
networkPolicy:
  enabled: true
  api: [{ podSelector: {} }]
  picker: [{ podSelector: {} }]
  gateway: []
  # More rules, as for the ports of `proxy_listen` or `events_listen`.
  ingress: []
  # With any rule here, all other egress is denied.
  egress: []

monitoring:
  # A PodMonitor and the alerts. Add Prometheus's namespace to networkPolicy.api.
  prometheusOperator: false
  labels: {}
  # A ConfigMap that Grafana's sidecar finds.
  dashboard: false

nodeSelector: {}
tolerations: []
