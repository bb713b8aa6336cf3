# A StatefulSet, because each pod keeps its jobs on a volume of its own.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pixserve
spec:
  serviceName: pixserve-pods
  podManagementPolicy: Parallel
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
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/pixserve/config, readOnly: true}
            - {name: secret, mountPath: /etc/pixserve/secret, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: pixserve}}
        - {name: secret, secret: {secretName: pixserve}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
