# For `promtool test rules`. In each case, "bad" must fire and "good" must not.
rule_files: [helm/trunkline/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: TTFT is slow for 10% of requests, but not for only 2%
    interval: 1m
    input_series:
      - series: 'trunkline_time_to_first_token_seconds_bucket{model_name="bad",le="0.5"}'
        values: 0+90x20
      - series: 'trunkline_time_to_first_token_seconds_bucket{model_name="bad",le="1.0"}'
        values: 0+100x20
      - series: 'trunkline_time_to_first_token_seconds_bucket{model_name="bad",le="+Inf"}'
        values: 0+100x20
      - series: 'trunkline_time_to_first_token_seconds_bucket{model_name="good",le="0.5"}'
        values: 0+98x20
      - series: 'trunkline_time_to_first_token_seconds_bucket{model_name="good",le="1.0"}'
        values: 0+100x20
      - series: 'trunkline_time_to_first_token_seconds_bucket{model_name="good",le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - {alertname: TrunklineSlowFirstToken, eval_time: 4m, exp_alerts: []}
      - alertname: TrunklineSlowFirstToken
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations:
              summary: "bad: P95 time to first token is over 500 ms"

  - name: steady rejections, but not one burst
    interval: 1m
    input_series:
      - series: 'trunkline_refusals_total{model_name="bad",reason="queue_full"}'
        values: 0+3x20
      - series: 'trunkline_refusals_total{model_name="good",reason="queue_full"}'
        values: 0 0 0 50x17
    alert_rule_test:
      - {alertname: TrunklineRefusingRequests, eval_time: 4m, exp_alerts: []}
      - alertname: TrunklineRefusingRequests
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad, reason: queue_full}
            exp_annotations:
              summary: "bad: requests are being rejected continuously (queue_full)"

  - name: server errors, but not client errors
    interval: 1m
    input_series:
      - series: 'trunkline_requests_total{model_name="bad",code="OK"}'
        values: 0+98x20
      - series: 'trunkline_requests_total{model_name="bad",code="UNAVAILABLE"}'
        values: 0+2x20
      - series: 'trunkline_requests_total{model_name="good",code="OK"}'
        values: 0+500x20
      - series: 'trunkline_requests_total{model_name="good",code="INTERNAL"}'
        values: 0+1x20
      - series: 'trunkline_requests_total{model_name="good",code="INVALID_ARGUMENT"}'
        values: 0+50x20
    alert_rule_test:
      - {alertname: TrunklineFailingRequests, eval_time: 4m, exp_alerts: []}
      - alertname: TrunklineFailingRequests
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: bad}
            exp_annotations:
              summary: "bad: over 1% of requests fail with a server error"

  - name: routers that were never ready or are gone, but not while one of two is ready
    interval: 1m
    input_series:
      - series: 'trunkline_router_ready{namespace="bad"}'
        values: 0x20
      - series: 'trunkline_router_ready{namespace="gone"}'
        values: 1 1 stale
      - series: 'trunkline_router_ready{namespace="good",instance="a"}'
        values: 0x20
      - series: 'trunkline_router_ready{namespace="good",instance="b"}'
        values: 1x20
    alert_rule_test:
      - {alertname: TrunklineDown, eval_time: 9m, exp_alerts: []}
      - alertname: TrunklineDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: bad}
            exp_annotations: {summary: "No router is ready"}
          - exp_labels: {severity: critical, namespace: gone}
            exp_annotations: {summary: "No router is ready"}

  - name: a frozen worker, but not a draining one
    interval: 1m
    input_series:
      - series: 'trunkline_request_moves_total{model_name="bad",reason="freeze"}'
        values: 0 0 3x9
      - series: 'trunkline_request_moves_total{model_name="good",reason="drain"}'
        values: 0 0 3x9
    alert_rule_test:
      - alertname: TrunklineWorkerFrozen
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: bad}
            exp_annotations:
              summary: "bad: a worker stopped responding while it had requests in flight"

  - name: no router has a worker, but not when only one router has none
    interval: 1m
    input_series:
      - series: 'trunkline_router_workers{model_name="bad",instance="a"}'
        values: 2 0x10
      - series: 'trunkline_router_workers{model_name="good",instance="a"}'
        values: 0x11
      - series: 'trunkline_router_workers{model_name="good",instance="b"}'
        values: 1x11
    alert_rule_test:
      - {alertname: TrunklineNoWorkers, eval_time: 5m, exp_alerts: []}
      - alertname: TrunklineNoWorkers
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: bad}
            exp_annotations:
              summary: "bad: no router has a ready worker"

  - name: a stall is still reported after the worker has exited
    interval: 1m
    input_series:
      - series: 'trunkline_engine_step_age_seconds{instance="bad"}'
        values: 0 0 22 stale
      - series: 'trunkline_engine_step_age_seconds{instance="good"}'
        values: 0 3 0 9 0x20
    alert_rule_test:
      - {alertname: TrunklineEngineStalled, eval_time: 1m, exp_alerts: []}
      - {alertname: TrunklineEngineStalled, eval_time: 15m, exp_alerts: []}
      - alertname: TrunklineEngineStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "bad: an engine step took 15 s or more"

  - name: a model that cannot load, but not one that is mended at once
    interval: 1m
    input_series:
      - series: 'trunkline_repository_load_failed{instance="bad", model_name="m"}'
        values: 1x6
      - series: 'trunkline_repository_load_failed{instance="good", model_name="m"}'
        values: 0 0 1 1 1 1 1
    alert_rule_test:
      - alertname: TrunklineModelLoadFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, model_name: m}
            exp_annotations:
              summary: "bad: the last load of m failed"

  - name: a new failure to wake, but not old ones
    interval: 1m
    input_series:
      - series: 'trunkline_model_wake_failures_total{instance="bad", model_name="m"}'
        values: 0 0 1x5
      - series: 'trunkline_model_wake_failures_total{instance="good", model_name="m"}'
        values: 3x7
    alert_rule_test:
      - alertname: TrunklineModelWakeFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, model_name: m}
            exp_annotations:
              summary: "bad: m failed to wake"

  - name: a disk that keeps failing or stays stalled, but not one failed write
    interval: 1m
    input_series:
      - series: 'trunkline_kv_offload_disk_write_errors_total{instance="failing"}'
        values: 0+1x15
      - series: 'trunkline_kv_offload_disk_write_errors_total{instance="good"}'
        values: 0 1x14
      - series: 'trunkline_kv_offload_disk_stalled{instance="stalled"}'
        values: 1x15
    alert_rule_test:
      - alertname: TrunklineKvDiskFailing
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, instance: failing}
            exp_annotations:
              summary: "failing: the KV cache's disk is failing or stalled"
          - exp_labels: {severity: warning, instance: stalled}
            exp_annotations:
              summary: "stalled: the KV cache's disk is failing or stalled"

  - name: kernel fallback
    interval: 1m
    input_series:
      - series: 'trunkline_kernel_fallback{instance="bad"}'
        values: 1x5
      - series: 'trunkline_kernel_fallback{instance="good"}'
        values: 0x5
    alert_rule_test:
      - alertname: TrunklineKernelFallback
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "bad: at least one operation runs on the slower torch reference instead of a tuned kernel"

  - name: a worker that no router uses, but not one that stands by during an upgrade
    interval: 1m
    input_series:
      - series: 'trunkline_routers{instance="bad",model_name="m"}'
        values: 0x20
      - series: 'trunkline_routers{instance="good",model_name="m"}'
        values: 0x10 2x10
    alert_rule_test:
      - {alertname: TrunklineWorkerUnused, eval_time: 14m, exp_alerts: []}
      - alertname: TrunklineWorkerUnused
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, model_name: m}
            exp_annotations:
              summary: "bad: m is loaded, but no router uses this worker"

  - name: an idle GPU with one busy moment
    interval: 1m
    input_series:
      - series: 'trunkline_gpu_utilization_ratio{instance="bad"}'
        values: 0.2x14 0.9 0.2x30
      - series: 'trunkline_gpu_utilization_ratio{instance="good"}'
        values: 0.45x45
    alert_rule_test:
      - {alertname: TrunklineGpuUnderused, eval_time: 29m, exp_alerts: []}
      - alertname: TrunklineGpuUnderused
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad}
            exp_annotations:
              summary: "bad: GPU utilization has been under 40% for 30 minutes"

  - name: a GPU that is 95% allocated, but not if its KV cache is mostly unused
    interval: 1m
    input_series:
      - series: 'trunkline_gpu_memory_total_bytes{instance="bad"}'
        values: 100x10
      - series: 'trunkline_gpu_memory_total_bytes{instance="good"}'
        values: 100x10
      - series: 'trunkline_gpu_memory_used_bytes{instance="bad"}'
        values: 95x10
      - series: 'trunkline_gpu_memory_used_bytes{instance="good"}'
        values: 95x10
      - series: 'trunkline_kv_cache_bytes{instance="bad"}'
        values: 60x10
      - series: 'trunkline_kv_cache_bytes{instance="good"}'
        values: 60x10
      - series: 'trunkline_kv_cache_usage_perc{instance="bad"}'
        values: 0.98x10
      - series: 'trunkline_kv_cache_usage_perc{instance="good"}'
        values: 0.3x10
    alert_rule_test:
      - {alertname: TrunklineGpuMemoryHigh, eval_time: 4m, exp_alerts: []}
      - alertname: TrunklineGpuMemoryHigh
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "bad: over 90% of GPU memory is in use, not counting unused KV cache"

  - name: 81 degrees, but not 80
    interval: 1m
    input_series:
      - series: 'trunkline_gpu_temperature_celsius{instance="bad"}'
        values: 81x15
      - series: 'trunkline_gpu_temperature_celsius{instance="good"}'
        values: 80x15
    alert_rule_test:
      - {alertname: TrunklineGpuHot, eval_time: 9m, exp_alerts: []}
      - alertname: TrunklineGpuHot
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "bad: the GPU is over 80 °C"

  - name: a new PCIe replay, but not old ones
    interval: 1m
    input_series:
      - series: 'trunkline_gpu_pcie_replays_total{instance="bad"}'
        values: 0 0 0 1x20
      - series: 'trunkline_gpu_pcie_replays_total{instance="good"}'
        values: 7x23
    alert_rule_test:
      - {alertname: TrunklineGpuPcieReplays, eval_time: 2m, exp_alerts: []}
      - {alertname: TrunklineGpuPcieReplays, eval_time: 20m, exp_alerts: []}
      - alertname: TrunklineGpuPcieReplays
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "bad: the GPU's PCIe link has retransmitted packets"
