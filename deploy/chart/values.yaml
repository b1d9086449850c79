# sidecar: each pod is a gateway, with Envoy in front and kvatlas beside it.
# proxy: kvatlas is the gateway itself. Only this mode can resume streams, check API keys and hand off prefills.
# standalone: kvatlas alone, for a router that calls its API or a gateway that calls its picker.
mode: sidecar
# Ignored while autoscaling is on.
replicas: 2
# For a cluster whose pods have IPv6 addresses first.
ipv6: false

image:
  repository: kvatlas
  # By default the chart's appVersion.
  tag: ""
  # Such as sha256:0123..., in place of the tag.
  digest: ""
  pullPolicy: ""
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

# The Service of the API.
service:
  annotations: {}

# The Service that clients use, in sidecar and proxy mode.
gateway:
  # By default envoy.serviceType.
  serviceType: ""
  annotations: {}
  # A kubernetes.io/tls Secret. With it the gateway speaks only TLS, on port 443.
  tlsSecret: ""

proxy:
  # How long the requests of a pod that is leaving may go on.
  drainSeconds: 600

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
  # How long the requests of a pod that is leaving may go on. It leaves sooner once they have ended.
  drainSeconds: 600
  resources:
    requests: { cpu: 250m, memory: 128Mi }
    # It keeps each request's body until the answer begins, so that it can try again.
    limits: { memory: 1Gi }
  serviceType: ClusterIP
  # Merged into the container's.
  securityContext: {}
  volumeMounts: []
  accessLog: true
  # Additions to files/envoy.yaml. These filters run before the request is routed, as for authentication.
  extraHttpFilters: []
  # These come before the chart's own. The cluster `picking` leads to the engines.
  extraRoutes: []
  extraClusters: []
  # Merged into the gateway's HttpConnectionManager, and into the whole configuration. A list replaces the one that is there.
  connectionManager: {}
  bootstrap: {}

# Who may connect, as NetworkPolicy peers. An empty list means everybody.
networkPolicy:
  enabled: true
  api: [{ podSelector: {} }]
  picker: [{ podSelector: {} }]
  gateway: []
  # More rules, as for the port of `events_listen`, or of `proxy_listen` outside proxy mode.
  ingress: []
  # With any rule here, all other egress is denied.
  egress: []

monitoring:
  # A PodMonitor and the alerts. Add Prometheus's namespace to networkPolicy.api.
  prometheusOperator: false
  labels: {}
  # A ConfigMap that Grafana's sidecar finds.
  dashboard: false

# A HorizontalPodAutoscaler for kvatlas itself. Give storeSecret with it, so that the replicas share their leases.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 6
  targetCPUUtilizationPercentage: 70
  # Further ones, besides the CPU.
  metrics: []
  behavior: {}

podAnnotations: {}
podLabels: {}
serviceAccount:
  annotations: {}
# These are merged into contexts that meet the `restricted` standard. A null removes a key, as OpenShift needs for the user.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
securityContext: {}
priorityClassName: ""
# By default the mode's drainSeconds, and 35 more.
terminationGracePeriodSeconds: null
affinity: {}
# By default the replicas are spread over the nodes.
topologySpreadConstraints: []
nodeSelector: {}
tolerations: []
