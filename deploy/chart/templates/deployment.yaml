{{- $isSidecar := eq .Values.mode "sidecar" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvatlas.name" . }}
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  # An old replica stays until a new one has started warm from it.
  strategy: { rollingUpdate: { maxUnavailable: 0, maxSurge: 1 } }
  selector:
    matchLabels: {{ include "kvatlas.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ include "kvatlas.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: kvatlas
        {{- if $isSidecar }}
        checksum/envoy: {{ .Files.Get "files/envoy.yaml" | sha256sum | quote }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "kvatlas.name" . }}
      automountServiceAccountToken: {{ ne (include "kvatlas.discovers" .) "" }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add 35 (ternary .Values.envoy.drainSeconds .Values.picker.drainSeconds $isSidecar) }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ include "kvatlas.selector" . | nindent 14 }}
      {{ ternary "initContainers" "containers" $isSidecar }}:
        - {{ include "kvatlas.container" . | indent 10 | trim }}
      {{- if $isSidecar }}
      containers:
        - name: envoy
          image: {{ .Values.envoy.image | quote }}
          args: [--config-path, /etc/envoy/envoy.yaml, --disable-hot-restart, --concurrency, {{ .Values.envoy.concurrency | quote }}]
          ports:
            - { name: gateway, containerPort: 8000 }
          readinessProbe:
            tcpSocket: { port: gateway }
            periodSeconds: 2
          lifecycle: { preStop: { sleep: { seconds: {{ .Values.envoy.drainSeconds }} } } }
          resources: {{ toYaml .Values.envoy.resources | nindent 12 }}
          securityContext: {{ include "kvatlas.confinement" . | nindent 12 }}
          volumeMounts:
            - { name: envoy, mountPath: /etc/envoy, readOnly: true }
      {{- end }}
      volumes:
        - { name: cache, emptyDir: { sizeLimit: 1Gi } }
        {{- if $isSidecar }}
        - { name: envoy, configMap: { name: {{ include "kvatlas.name" . }}-envoy } }
        {{- else if .Values.picker.tlsSecret }}
        - { name: tls, secret: { secretName: {{ .Values.picker.tlsSecret | quote }} } }
        {{- end }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvatlas.name" . }}
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "kvatlas.selector" . | nindent 6 }}
{{- end }}
