# Prometheus rules for the metrics that a worker adds to its engine's /metrics.
# Begin each runbook_url with the address at which your team reads this repository.
groups:
  - name: shadow-engine
    rules:
      - alert: ShadowEngineNotServing
        expr: shadow_engine_active == 0 and shadow_engine_has_served == 1
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost both engines, and is holding requests."
          runbook_url: docs/runbook.md#shadowenginenotserving
      - alert: ShadowEngineNotArmed
        expr: shadow_engine_armed == 0
        for: 10m # above your engine's start time
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no shadow. `shadow-engine status` says why."
          runbook_url: docs/runbook.md#shadowenginenotarmed
      - alert: ShadowEngineFailingOften
        expr: sum without (cause) (increase(shadow_engine_failovers_total{cause=~"killed|error|hang"}[1h])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The engines of {{ $labels.instance }} died three times or more in an hour."
          runbook_url: docs/runbook.md#shadowenginefailingoften
      - alert: ShadowEngineRequestsFailed
        expr: increase(shadow_engine_requests_failed_total{reason="cut"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed requests in a takeover."
          runbook_url: docs/runbook.md#shadowenginerequestsfailed
      - alert: ShadowEngineKilledByRequest
        expr: increase(shadow_engine_requests_failed_total{reason="poison"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a request that kills engines. Its log says which."
          runbook_url: docs/runbook.md#shadowenginekilledbyrequest
      - alert: ShadowEngineCacheDamaged
        expr: increase(shadow_engine_cache_blocks_dropped_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} dropped KV blocks that failed their checksum at a takeover."
          runbook_url: docs/runbook.md#shadowenginecachedamaged
