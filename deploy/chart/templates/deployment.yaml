{{- $isSidecar := eq .Values.mode "sidecar" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvatlas.name" . }}
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # An old replica stays until a new one has started warm from it.
  strategy: { rollingUpdate: { maxUnavailable: 0, maxSurge: 1 } }
  selector:
    matchLabels: {{ include "kvatlas.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ mergeOverwrite (include "kvatlas.labels" . | fromYaml) .Values.podLabels | toJson }}
      {{- $annotations := dict "kubectl.kubernetes.io/default-container" "kvatlas" }}
      {{- if $isSidecar }}{{ $_ := set $annotations "checksum/envoy" (include "kvatlas.envoyConfig" . | sha256sum) }}{{ end }}
      annotations: {{ mergeOverwrite $annotations .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ include "kvatlas.name" . }}
      automountServiceAccountToken: {{ ne (include "kvatlas.discovers" .) "" }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds | default (add 35 (include "kvatlas.drainSeconds" .)) | int }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      affinity: {{ toJson .Values.affinity }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}{{ toYaml . | nindent 8 }}{{ else }}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ include "kvatlas.selector" . | nindent 14 }}
        {{- end }}
      {{ ternary "initContainers" "containers" $isSidecar }}:
        - {{ include "kvatlas.container" . | indent 10 | trim }}
      {{- if $isSidecar }}
      containers:
        - {{ include "kvatlas.envoy" . | indent 10 | trim }}
      {{- end }}
      volumes:
        - { name: cache, emptyDir: { sizeLimit: 1Gi } }
        {{- if $isSidecar }}
        - { name: envoy, configMap: { name: {{ include "kvatlas.name" . }}-envoy } }
        {{- end }}
        {{- with ternary .Values.picker.tlsSecret .Values.gateway.tlsSecret (eq .Values.mode "standalone") }}
        - { name: tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- if gt (int (ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled)) 1 }}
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
