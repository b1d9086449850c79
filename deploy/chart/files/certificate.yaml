# The gateway's certificate, which Envoy reads again when Kubernetes renews it.
resources:
  - "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret
    name: gateway
    tls_certificate:
      certificate_chain: { filename: /tls/tls.crt }
      private_key: { filename: /tls/tls.key }
