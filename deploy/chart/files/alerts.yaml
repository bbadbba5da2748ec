# The chart narrows each job's pattern to its own release, and adds its `models` where marked.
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
      - alert: TokenwireModelDown
        expr: |
          (
            max by (namespace, job, model) (tokenwire_held_requests{job=~".+"})
            # LISTED
          ) unless max by (namespace, job, model) (tokenwire_engine_up{job=~".+"}) == 1
            and on (namespace, job) tokenwire_engine_up{job=~".+"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} has no engine that takes work, while other models have."
      - alert: TokenwireKeyFileBroken
        expr: |
          min by (namespace, job, option) (tokenwire_key_file_ok{job=~".+"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: >-
            The --{{ $labels.option }} file did not reload, so its old keys are in force and a new
            gateway cannot start. A gateway's log has the cause.
      - alert: TokenwireRatesNotShared
        expr: |
          max by (namespace, job) (tokenwire_rates_enforced_alone{job=~".+"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The store is down, so each gateway enforces the teams' rates by itself.
      - alert: TokenwireLogLinesLost
        expr: |
          sum by (namespace, job) (increase(tokenwire_log_lines_dropped_total{job=~".+"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Lines of the request log were lost, so a bill made from it is short.
      - alert: TokenwireErrors
        expr: |
          sum by (namespace, job, model) (rate(tokenwire_requests_total{job=~".+", outcome=~"engine_failed|no_engine|internal_error|overloaded|store_down|store_full"}[5m]))
            / sum by (namespace, job, model) (rate(tokenwire_requests_total{job=~".+"}[5m])) > 0.02
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 2% of a model's requests fail through no fault of the client.
      - alert: TokenwireSlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (namespace, job, model, le) (rate(tokenwire_time_to_first_token_seconds_bucket{job=~".+"}[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in ten of a model waits over 10 s for its first token. Requests are held or queued.
      - alert: TokenwireGatewayBusy
        expr: |
          rate(process_cpu_seconds_total{job=~".+"}[5m]) > 0.85
            and on (job, instance) tokenwire_streams{job=~".+"}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A gateway is near the one core that it can use. Add replicas.
