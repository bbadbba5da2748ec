# The chart narrows each `job=~".+"` to its own release.
groups:
  - name: tokenwire
    rules:
      - alert: TokenwireNoEngine
        expr: |
          max by (namespace, job) (tokenwire_streams{job=~".+"})
            unless max by (namespace, job) (tokenwire_engine_up{job=~".+"}) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No gateway has an engine that takes work.
      - alert: TokenwireErrors
        expr: |
          sum by (namespace, job) (rate(tokenwire_requests_total{job=~".+", outcome=~"engine_failed|no_engine|internal_error|overloaded|store_down|store_full"}[5m]))
            / sum by (namespace, job) (rate(tokenwire_requests_total{job=~".+"}[5m])) > 0.02
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 2% of requests fail through no fault of the client.
      - alert: TokenwireSlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (namespace, job, le) (rate(tokenwire_time_to_first_token_seconds_bucket{job=~".+"}[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in ten waits over 10 s for its first token. Requests are held or queued.
      - alert: TokenwireGatewayBusy
        expr: |
          rate(process_cpu_seconds_total{job=~".+"}[5m]) > 0.85
            and on (job, instance) tokenwire_streams{job=~".+"}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A gateway is near the one core that it can use. Add replicas.
