apiVersion: v1
kind: Service
metadata:
  name: pixserve
spec:
  selector: {app: pixserve}
  ports:
    - {name: http, port: 8080, targetPort: http}
