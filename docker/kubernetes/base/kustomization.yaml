apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml, service.yaml, storage.yaml, autoscaler.yaml]
configMapGenerator:
  - name: pixserve
    files: [pixserve.yaml]
