apiVersion: v2
name: kvatlas
description: A KV-cache indexer and prefix-aware router for LLM engines
version: 0.2.0
appVersion: 0.2.0
# For sidecar containers.
kubeVersion: ">=1.30.0-0"
