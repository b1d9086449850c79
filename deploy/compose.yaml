# One vLLM for each GPU of this machine, and kvatlas in front of them. From the repository's root:
#   MODEL=Qwen/Qwen3-8B KVATLAS_TOKEN=secret docker compose -f deploy/compose.yaml up
# For more GPUs, copy an engine and add it to KVATLAS_WORKER and depends_on.
name: kvatlas

x-engine: &engine
  image: docker.io/vllm/vllm-openai:${VLLM_TAG:-v0.32.0}
  command:
    - ${MODEL:?name a model, as in MODEL=Qwen/Qwen3-8B}
    - --enable-prefix-caching
    - --enable-prompt-tokens-details
    - --kv-events-config
    - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
  environment:
    HF_TOKEN:
    PYTHONHASHSEED: "0"
  # The event sockets tell every prompt, so no port of an engine is published.
  volumes: [models:/root/.cache/huggingface]
  shm_size: 8gb
  restart: unless-stopped

services:
  engine-0:
    <<: *engine
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }] } } }
  engine-1:
    <<: *engine
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }] } } }
  kvatlas:
    build: { context: .., dockerfile: deploy/Dockerfile }
    environment:
      HF_TOKEN:
      KVATLAS_WORKER: http://engine-0:8000,http://engine-1:8000
      KVATLAS_PROXY_LISTEN: 0.0.0.0:8000
      KVATLAS_LISTEN: 0.0.0.0:8080
      KVATLAS_TOKEN: ${KVATLAS_TOKEN:?choose a token for the status page and the API}
    # Only this machine reaches them, since the proxy has no API keys yet.
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8080:8080"]
    # Its requests may go on for ten minutes, and the engines stop only after it.
    depends_on: [engine-0, engine-1]
    stop_grace_period: 635s
    restart: unless-stopped

volumes:
  models:
