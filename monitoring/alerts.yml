# Prometheus alert rules for the scrape job `pixserve`. See docs/reference/monitoring.md.
groups:
  - name: pixserve
    rules:
      - alert: PixserveDown
        expr: up{job="pixserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics. Check that it is running."

      - alert: PixserveNoWorker
        expr: PixserveModelState{job="pixserve", State=~"loading|broken"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.ModelName }} on {{ $labels.instance }} has no worker. /ping says why."

      - alert: PixserveModelFailing
        expr: |
          sum by (instance, ModelName) (rate(PixserveErrors{job="pixserve", Type=~"InferenceError|InternalError|OutOfMemory"}[5m]))
            > 0.05 * sum by (instance, ModelName) (
              rate(PixserveImages{job="pixserve"}[5m]) or rate(PixserveErrors{job="pixserve"}[5m])
            )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.ModelName }} on {{ $labels.instance }} fails over 5% of requests. The log has each cause."

      - alert: PixserveWorkersDying
        expr: increase(PixserveRefusals{job="pixserve", Type="WorkerDied"}[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} are lost to dying workers. If memory ran out, lower memory_mb."

      - alert: PixserveOverloaded
        expr: rate(PixserveRefusals{job="pixserve", Type="Overloaded"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns requests away. Add workers or machines, or set max_side."

      - alert: PixserveSlow
        expr: |
          histogram_quantile(0.95, sum by (instance, ModelName, le) (rate(PixserveRequestSeconds_bucket{job="pixserve"}[5m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 to {{ $labels.ModelName }} on {{ $labels.instance }} takes over 30 s."

      - alert: PixserveMemoryLow
        expr: MemoryUtilization{job="pixserve", Level="Host"} > 90
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses over 90% of its memory. Lower memory_mb or the number of workers."

      - alert: PixserveGpuMemoryLow
        expr: GPUMemoryUtilization{job="pixserve"} > 95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.DeviceId }} of {{ $labels.instance }} is over 95% full. Lower memory_mb or batch_size."

      - alert: PixserveDiskLow
        expr: DiskUtilization{job="pixserve", Level="Host"} > 90
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is over 90% full. Replacing a model needs room for a copy."
