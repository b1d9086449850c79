groups:
  - name: kvatlas
    rules:
      - alert: KvatlasDown
        expr: up{job=~".*kvatlas.*"} == 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot be scraped." }
      - alert: KvatlasNoWorkers
        expr: kvatlas_workers == 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} knows no worker." }
      - alert: KvatlasNoWorkerReached
        expr: kvatlas_workers > 0 unless on (job, instance) kvatlas_stream_health
        for: 10m
        labels: { severity: critical }
        annotations: { summary: "No worker has told {{ $labels.instance }} its model. Run kvatlas doctor." }
      - alert: KvatlasNoHealthyWorker
        expr: count by (job, model) (kvatlas_stream_health) unless count by (job, model) (kvatlas_stream_health{health!="unhealthy"})
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "No worker of {{ $labels.model }} takes requests." }
      - alert: KvatlasStreamNotScored
        expr: |
          count by (job, worker) (kvatlas_stream_state{state=~"connecting|recovering|down"})
          and count by (job, worker) (kvatlas_stream_health{health="healthy"})
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.worker }} serves, but its events do not arrive. Run kvatlas doctor." }
      - alert: KvatlasLosingEvents
        expr: max by (job, worker) (increase(kvatlas_stream_gaps_total[30m])) > 2
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.worker }} keeps losing batches, so its scores are too low. Run kvatlas doctor." }
      - alert: KvatlasUnreadableEvents
        expr: max by (job, worker) (increase(kvatlas_stream_unreadable_batches_total[10m])) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.worker }} sends batches that this kvatlas cannot read." }
      - alert: KvatlasHitsNotDelivered
        expr: |
          sum by (job) (rate(kvatlas_reuse_tokens_total{kind="delivered"}[10m]))
          < 0.8 * sum by (job) (rate(kvatlas_reuse_tokens_total{kind="chosen"}[10m]))
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "The engines deliver less than 80% of the predicted hits. Run kvatlas doctor." }
      - alert: KvatlasRoutingWithoutTokens
        expr: |
          sum by (job) (rate(kvatlas_tokenize_fallbacks_total[10m]))
          > 0.5 * sum by (job) (rate(kvatlas_tokenize_seconds_count[10m]))
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "Most texts are routed without all their tokens. See the reason label." }
      - alert: KvatlasIndexFull
        expr: kvatlas_index_bytes > 0.9 * kvatlas_index_limit_bytes
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} is near its memory limit, past which it drops blocks." }
      - alert: KvatlasDependencyFault
        expr: kvatlas_dependency_up == 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} carries on without its {{ $labels.dependency }}." }
