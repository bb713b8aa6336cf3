# It needs Prometheus and prometheus-adapter. docs/reference/containers.md has the adapter's rule.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pixserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pixserve}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: PixserveQueued}
        target: {type: AverageValue, averageValue: "2"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
