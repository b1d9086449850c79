# Envoy on port 8000, in front of `kvatlas serve --ext-proc-listen 127.0.0.1:9002`. Its statistics are on port 9902.
admin:
  address: { socket_address: { address: 127.0.0.1, port_value: 9901 } }
bootstrap_extensions:
  - name: envoy.bootstrap.internal_listener
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener
static_resources:
  listeners:
    - name: gateway
      address: { socket_address: { address: 0.0.0.0, port_value: 8000 } }
      # A larger request is not tried again.
      per_connection_buffer_limit_bytes: 4194304
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: gateway
                normalize_path: true
                path_with_escaped_slashes_action: REJECT_REQUEST
                # So that clients cannot set Envoy's own x-envoy-* headers.
                use_remote_address: true
                # An answer that is not a stream is silent until it is whole.
                stream_idle_timeout: 600s
                # Otherwise a client's pool would keep sending requests to a pod that is leaving.
                common_http_protocol_options: { max_connection_duration: 15s }
                http1_safe_max_connection_duration: true
                drain_timeout: 5s
                access_log:
                  - name: requests
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
                      log_format:
                        json_format:
                          time: "%START_TIME%"
                          request_id: "%REQ(X-REQUEST-ID)%"
                          client: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"
                          method: "%REQ(:METHOD)%"
                          # A query may hold a key.
                          path: "%PATH(NQ:PATH)%"
                          status: "%RESPONSE_CODE%"
                          flags: "%RESPONSE_FLAGS%"
                          attempts: "%UPSTREAM_REQUEST_ATTEMPT_COUNT%"
                          first_byte_ms: "%RESPONSE_DURATION%"
                          total_ms: "%DURATION%"
                route_config:
                  virtual_hosts:
                    - name: engines
                      domains: ["*"]
                      # 503 means that no engine has begun an answer. kvatlas knows a retry by its id, and chooses another.
                      retry_policy:
                        retry_on: retriable-status-codes
                        retriable_status_codes: [503]
                        num_retries: 3
                        retry_back_off: { base_interval: 0.1s }
                      routes:
                        # The engines' other routes can load adapters and empty caches.
                        - match:
                            safe_regex:
                              regex: "/v1/((chat/)?completions|messages(/count_tokens)?|embeddings|models|rerank|score)"
                          route: { cluster: picking, timeout: 0s }
                        - match:
                            safe_regex:
                              regex: "/v1/(responses(/[a-zA-Z0-9_-]+(/cancel)?)?|audio/trans(criptions|lations))"
                          route: { cluster: picking, timeout: 0s }
                        - match:
                            safe_regex:
                              regex: "/v1/(classify|decisions|systemone|(de)?tokenize|chat/completions/batch|models/.+)"
                          route: { cluster: picking, timeout: 0s }
                        - match: { safe_regex: { regex: "/v1/((chat/)?completions/(de)?render|(messages|responses)/render)" } }
                          route: { cluster: picking, timeout: 0s }
                        # vLLM's API key does not guard its inference routes outside /v1, so those stay closed.
                        - match: { safe_regex: { regex: "/(generate|health|ping)" } }
                          route: { cluster: picking, timeout: 0s }
                http_filters:
                  - &router
                    name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
    # A retry does not run a listener's filters again, so the picker is behind one of its own, which each attempt passes.
    - name: picking
      internal_listener: {}
      # With BUFFERED bodies this is also the largest request.
      per_connection_buffer_limit_bytes: 4194304
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: picking
                stream_idle_timeout: 600s
                access_log:
                  - name: failed_attempts
                    filter:
                      status_code_filter:
                        comparison: { op: GE, value: { default_value: 500, runtime_key: kvatlas.logged_status } }
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
                      log_format:
                        json_format:
                          time: "%START_TIME%"
                          request_id: "%REQ(X-REQUEST-ID)%"
                          worker: "%UPSTREAM_HOST%"
                          status: "%RESPONSE_CODE%"
                          cause: "%RESPONSE_CODE_DETAILS%"
                route_config:
                  virtual_hosts:
                    - name: engines
                      domains: ["*"]
                      routes: [{ match: { prefix: / }, route: { cluster: engines, timeout: 0s } }]
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service: { envoy_grpc: { cluster_name: kvatlas } }
                      # Without the picker, a client's own destination header would be followed.
                      failure_mode_allow: false
                      # Longer than kvatlas holds a request in its queue.
                      message_timeout: 150s
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                      metadata_options:
                        forwarding_namespaces: { untyped: [envoy.lb, envoy.lb.subset_hint] }
                        receiving_namespaces: { untyped: [envoy.lb] }
                  - *router
    # The admin port can also stop Envoy, so only these two of its routes are opened.
    - name: statistics
      address: { socket_address: { address: 0.0.0.0, port_value: 9902 } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: statistics
                route_config:
                  virtual_hosts:
                    - name: admin
                      domains: ["*"]
                      routes:
                        - { match: { path: /stats/prometheus }, route: { cluster: admin } }
                        - { match: { path: /ready }, route: { cluster: admin } }
                http_filters: [*router]
  clusters:
    - name: engines
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config: { use_http_header: true, http_header_name: x-gateway-destination-endpoint }
      connect_timeout: 3s
      circuit_breakers: &roomy
        thresholds: [{ max_connections: 40000, max_pending_requests: 40000, max_requests: 40000, max_retries: 1000 }]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # The engines close an idle connection after 5 s, and a request sent just then would fail.
          common_http_protocol_options: { idle_timeout: 4s }
          explicit_http_config: { http_protocol_options: {} }
    - name: kvatlas
      type: STATIC
      connect_timeout: 1s
      circuit_breakers: *roomy
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      load_assignment:
        cluster_name: kvatlas
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9002 } } }
    - name: picking
      circuit_breakers: *roomy
      load_assignment:
        cluster_name: picking
        endpoints:
          - lb_endpoints: [{ endpoint: { address: { envoy_internal_address: { server_listener_name: picking } } } }]
    - name: admin
      load_assignment:
        cluster_name: admin
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9901 } } }
