apiVersion: apps/v1
kind: Deployment
metadata:
  name: pixserve
spec:
  template:
    spec:
      containers:
        - name: pixserve
          image: pixserve:gpu
          env:
            - {name: PIXSERVE_NEEDS_GPU, value: "true"}
          resources:
            requests: {memory: 8Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: "1"}
