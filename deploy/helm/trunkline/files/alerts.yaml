# docs/operations.md says what to do about each alert. Their tests are in deploy/alerts_test.yaml.
groups:
  - name: trunkline-service
    rules:
      - alert: TrunklineSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, model_name, le) (rate(trunkline_time_to_first_token_seconds_bucket[5m]))) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }}: P95 time to first token is over 500 ms"
      - alert: TrunklineRefusingRequests
        expr: sum by (namespace, model_name, reason) (rate(trunkline_refusals_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }}: requests are being rejected continuously ({{ $labels.reason }})"
      - alert: TrunklineFailingRequests
        expr: |
          sum by (namespace, model_name) (rate(trunkline_requests_total{code=~"INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
            / sum by (namespace, model_name) (rate(trunkline_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }}: over 1% of requests fail with a server error"
      # A router with no workers is removed from its Service, so it gets no requests and the alert above cannot fire.
      - alert: TrunklineNoWorkers
        expr: max by (namespace, model_name) (trunkline_router_workers) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }}: no router has a ready worker"
      # This also fires when no worker has ever registered a model, or when no router can be scraped any more.
      - alert: TrunklineDown
        expr: |
          max by (namespace) (trunkline_router_ready) == 0
            or (0 * max by (namespace) (max_over_time(trunkline_router_ready[1d]))
              unless max by (namespace) (trunkline_router_ready))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No router is ready"
      # A frozen process cannot be scraped, so this uses the routers' count of requests moved off frozen workers.
      - alert: TrunklineWorkerFrozen
        expr: sum by (namespace, model_name) (increase(trunkline_request_moves_total{reason="freeze"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }}: a worker stopped responding while it had requests in flight"
      # A stalled worker soon exits, so this looks at the last 10 minutes instead of using `for`.
      - alert: TrunklineEngineStalled
        expr: max_over_time(trunkline_engine_step_age_seconds[10m]) >= 15
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: an engine step took 15 s or more"
      # The wait lets a rolling upgrade pass, in which a new revision's workers stand by until the old ones drain.
      - alert: TrunklineWorkerUnused
        expr: trunkline_routers == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.model_name }} is loaded, but no router uses this worker"
      - alert: TrunklineModelLoadFailed
        expr: trunkline_repository_load_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: the last load of {{ $labels.model_name }} failed"
      - alert: TrunklineModelWakeFailed
        expr: increase(trunkline_model_wake_failures_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.model_name }} failed to wake"
      - alert: TrunklineKvDiskFailing
        expr: increase(trunkline_kv_offload_disk_write_errors_total[5m]) > 0 or trunkline_kv_offload_disk_stalled == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: the KV cache's disk is failing or stalled"
      - alert: TrunklineKernelFallback
        expr: trunkline_kernel_fallback == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: at least one operation runs on the slower torch reference instead of a tuned kernel"

  - name: trunkline-gpus
    rules:
      # The average keeps one busy sample from resetting the 30 minutes.
      - alert: TrunklineGpuUnderused
        expr: avg_over_time(trunkline_gpu_utilization_ratio[5m]) < 0.4
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }}: GPU utilization has been under 40% for 30 minutes"
      # The KV cache is allocated at start-up, so the part that no running request uses is counted as free.
      - alert: TrunklineGpuMemoryHigh
        expr: |
          (trunkline_gpu_memory_used_bytes - trunkline_kv_cache_bytes * (1 - trunkline_kv_cache_usage_perc))
            / trunkline_gpu_memory_total_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: over 90% of GPU memory is in use, not counting unused KV cache"
      - alert: TrunklineGpuHot
        expr: trunkline_gpu_temperature_celsius > 80
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: the GPU is over 80 °C"
      - alert: TrunklineGpuPcieReplays
        expr: increase(trunkline_gpu_pcie_replays_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: the GPU's PCIe link has retransmitted packets"
