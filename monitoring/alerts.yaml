# Prometheus alert rules, for a job named peft-serve that scrapes GET /metrics.
# The limits on errors and latency are starting points: set them to what your users can bear.
groups:
  - name: peft-serve
    rules:
      - alert: PeftServeDown
        expr: up{job="peft-serve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer its scrapes."

      - alert: PeftServeUsageUnwritten
        expr: max by (job) (peft_serve_usage_unwritten) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The usage log cannot be written. Its disk may be full.

      - alert: PeftServeNoModelReplica
        # A model that has scaled to zero has no rows waiting, and is fine.
        expr: >-
          sum by (job, base) (peft_serve_pending_rows) > 0
          and sum by (job, base) (peft_serve_replicas{deployment="Model"}) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests are waiting, and no model replica runs. `serve status` has the cause.

      - alert: PeftServeErrors
        expr: >-
          sum by (job, adapter, version)
            (rate(peft_serve_requests_total{outcome=~"generation|unavailable|deadline"}[5m]))
          / sum by (job, adapter, version) (rate(peft_serve_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the requests to {{ $labels.adapter }} {{ $labels.version }} fail.

      - alert: PeftServeOverloaded
        expr: sum by (job) (rate(peft_serve_requests_total{outcome="overloaded"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The queue is full, and requests get 429. Raise `max_replicas`, or add nodes.

      - alert: PeftServeSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
            sum by (job, adapter, le) (rate(peft_serve_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty to {{ $labels.adapter }} waits over 5 s for a token.

      - alert: PeftServeUpdateRefused
        expr: max by (job) (peft_serve_update_failed) > 0
        labels: {severity: warning}
        annotations:
          summary: A replica refused the latest user_config. `update_error` in /info says why.

      - alert: PeftServeGpuMissing
        expr: max by (job) (peft_serve_gpus_missing) > 0
        labels: {severity: critical}
        annotations:
          summary: A replica was given a GPU that torch cannot see, and runs on the CPU.
