# Scales a model's engines by how saturated kvatlas finds them. docs/queue.md explains the figure.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: engines
spec:
  # The Deployment of the engines, and not that of kvatlas.
  scaleTargetRef: { name: engines }
  minReplicaCount: 1
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # An engine takes minutes to start, and the figure does not fall before it has.
        scaleUp: { policies: [{ type: Percent, value: 50, periodSeconds: 300 }] }
        # An engine that leaves takes its sessions' caches with it.
        scaleDown: { stabilizationWindowSeconds: 900, policies: [{ type: Pods, value: 1, periodSeconds: 300 }] }
  triggers:
    - type: prometheus
      # The figure is a share of the whole fleet, so it must not be divided by the number of pods.
      metricType: Value
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: avg(avg_over_time(kvatlas_saturation{model="MODEL"}[2m]))
        threshold: "0.7"
        # No figure must not read as an idle fleet.
        ignoreNullValues: "false"
