apiVersion: v1
kind: Service
metadata:
  name: pixserve
spec:
  selector: {app: pixserve}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
# Gives each pod a name, such as pixserve-0.pixserve-pods. A job is known only to its own pod.
apiVersion: v1
kind: Service
metadata:
  name: pixserve-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # its jobs can be asked about while a worker restarts
  selector: {app: pixserve}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: metrics, port: 8082, targetPort: metrics}
