{{- /* files/envoy.yaml, with what the values add. */ -}}
{{- define "kvatlas.envoyConfig" -}}
{{- $values := .Values.envoy -}}
{{- $config := .Files.Get "files/envoy.yaml" | fromYaml -}}
{{- $static := $config.static_resources -}}
{{- range $static.listeners -}}
{{- if and $.Values.ipv6 .address }}{{ $_ := mergeOverwrite .address.socket_address (dict "address" "::" "ipv4_compat" true) }}{{ end -}}
{{- if not $values.accessLog }}{{ $_ := unset (first (first .filter_chains).filters).typed_config "access_log" }}{{ end -}}
{{- end -}}
{{- $chain := first (first $static.listeners).filter_chains -}}
{{- $manager := (first $chain.filters).typed_config -}}
{{- $host := first $manager.route_config.virtual_hosts -}}
{{- $_ := set $manager "http_filters" (concat $values.extraHttpFilters $manager.http_filters) -}}
{{- $_ := set $host "routes" (concat $values.extraRoutes $host.routes) -}}
{{- $_ := set $static "clusters" (concat $static.clusters $values.extraClusters) -}}
{{- if .Values.gateway.tlsSecret -}}
{{- /* Only a secret that comes from a file of its own is read again when it is renewed. */ -}}
{{- $source := dict "name" "gateway" "sds_config" (dict "path_config_source" (dict "path" "/etc/envoy/certificate.yaml")) -}}
{{- $context := dict "tls_certificate_sds_secret_configs" (list $source) "alpn_protocols" (list "h2" "http/1.1") -}}
{{- $typed := dict "@type" "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext" "common_tls_context" $context -}}
{{- $_ := set $chain "transport_socket" (dict "name" "envoy.transport_sockets.tls" "typed_config" $typed) -}}
{{- $_ := set $config "node" (dict "id" "gateway" "cluster" (include "kvatlas.name" .)) -}}
{{- end -}}
{{- $_ := mergeOverwrite $manager $values.connectionManager -}}
{{- mergeOverwrite $config $values.bootstrap | toYaml -}}
{{- end -}}

{{- define "kvatlas.envoy" -}}
name: envoy
image: {{ .Values.envoy.image | quote }}
args: [--config-path, /etc/envoy/envoy.yaml, --disable-hot-restart, --concurrency, {{ .Values.envoy.concurrency | quote }}]
ports:
  - { name: gateway, containerPort: 8000 }
  - { name: statistics, containerPort: 9902 }
readinessProbe:
  httpGet: { path: /ready, port: statistics }
  periodSeconds: 2
# Envoy ends its requests at SIGTERM, so it gets that only when kvatlas has none left.
lifecycle: { preStop: { httpGet: { path: /idlez, port: 8080 } } }
resources: {{ toYaml .Values.envoy.resources | nindent 2 }}
securityContext: {{ include "kvatlas.confinement" .Values.envoy.securityContext }}
volumeMounts:
  - { name: envoy, mountPath: /etc/envoy, readOnly: true }
  {{- if .Values.gateway.tlsSecret }}
  - { name: tls, mountPath: /tls, readOnly: true }
  {{- end }}
  {{- with .Values.envoy.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}
