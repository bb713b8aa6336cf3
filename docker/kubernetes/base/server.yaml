apiVersion: apps/v1
kind: Deployment
metadata:
  name: pixserve
spec:
  replicas: 2
  selector:
    matchLabels: {app: pixserve}
  template:
    metadata:
      labels: {app: pixserve}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8082"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # their variables have names like ours
      terminationGracePeriodSeconds: 45  # the pause below, and then 25 s for accepted requests
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: pixserve
          image: pixserve:cpu
          args: [start, --server-file, /etc/pixserve/config/pixserve.yaml]
          env:
            - name: PIXSERVE_JOBS_DATABASE
              valueFrom:
                secretKeyRef: {name: pixserve, key: database-url}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 8082}
          # Threads and memory follow these limits.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # The port opens once the models are downloaded. From then on the server is live, even
          # while they load.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:  # requests keep coming until the Service has dropped the pod
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: jobs, mountPath: /shared}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/pixserve/config, readOnly: true}
            - {name: secret, mountPath: /etc/pixserve/secret, readOnly: true}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: jobs, persistentVolumeClaim: {claimName: pixserve-jobs}}
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: pixserve}}
        - name: secret
          secret:
            secretName: pixserve
            items: [{key: tokens.yaml, path: tokens.yaml}]
