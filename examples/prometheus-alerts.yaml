# List this file under Prometheus's `rule_files`, or put its `groups` in a PrometheusRule's `spec`.
# None is critical, since an engine serves without its cache.
groups:
  # These need `lmcache-ascend store --metrics-port`.
  - name: lmcache-ascend-store
    rules:
      - alert: LMCacheAscendStoreDown
        # The second half finds a store that has died, whatever its scrape job is called.
        expr: >-
          lmcache_ascend_store_healthy == 0
          or (up == 0 and max_over_time(lmcache_ascend_store_healthy[1d]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The KV store at {{ $labels.instance }} is stuck or gone. Read its log, and restart it.
      - alert: LMCacheAscendStoreRestarting
        expr: resets(lmcache_ascend_store_uptime_seconds[1h]) >= 3
        labels: { severity: warning }
        annotations:
          summary: The KV store at {{ $labels.instance }} keeps restarting. Check its memory limit.
      - alert: LMCacheAscendTierDown
        expr: lmcache_ascend_store_tier_healthy == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.tier }} tier at {{ $labels.instance }} is out of use. `lmcache-ascend status` says why.
      - alert: LMCacheAscendTierBehind
        expr: >-
          rate(lmcache_ascend_store_tier_unwritten_objects_total[10m])
          / ignoring (tier) group_left () rate(lmcache_ascend_store_saved_objects_total[10m]) > 0.1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Over a tenth of the KV saved at {{ $labels.instance }} does not reach the {{ $labels.tier }} tier.
      - alert: LMCacheAscendTierTooSlow
        expr: lmcache_ascend_store_tier_too_slow == 1
        for: 1h
        labels: { severity: info }
        annotations:
          summary: Reading the {{ $labels.tier }} tier at {{ $labels.instance }} is slower than computing.
      - alert: LMCacheAscendDamagedObjects
        expr: increase(lmcache_ascend_store_damaged_objects_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: A lower tier at {{ $labels.instance }} has returned damaged KV. Check that disk or server.
      - alert: LMCacheAscendPinsCutShort
        expr: increase(lmcache_ascend_store_pins_cut_short_total[1h]) > 0
        labels: { severity: info }
        annotations:
          summary: Pins at {{ $labels.instance }} do not fit. Release some, or raise LMCACHE_ASCEND_MAX_PINNED.
      - alert: LMCacheAscendTooSmall
        expr: >-
          lmcache_ascend_store_estimated_hit_ratio{factor="2"}
          - ignoring (factor) lmcache_ascend_store_estimated_hit_ratio{factor="1"} > 0.05
        for: 1h
        labels: { severity: info }
        annotations:
          summary: Twice the {{ $labels.tier }} at {{ $labels.instance }} would add over 5 points to the hit rate.

  # These need only vLLM's own /metrics.
  - name: lmcache-ascend-engine
    rules:
      - alert: LMCacheAscendEngineNotCaching
        # An idle engine repeats the value of its last step, so only one with traffic counts.
        expr: >-
          vllm:lmcache_ascend_store_up == 0
          and on (instance, engine) rate(vllm:prompt_tokens_total[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The engine at {{ $labels.instance }} serves without its KV cache. Its log says why.
      - alert: LMCacheAscendLoadErrors
        expr: increase(vllm:lmcache_ascend_load_errors_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: Copies to an NPU at {{ $labels.instance }} have failed. Run `lmcache-ascend doctor`.
