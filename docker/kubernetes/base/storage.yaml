# What the pods share. With a managed PostgreSQL and S3, you need none of this.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: pixserve-jobs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: pixserve-database
spec:
  selector: {app: pixserve-database}
  ports:
    - {name: postgresql, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pixserve-database
spec:
  serviceName: pixserve-database
  selector:
    matchLabels: {app: pixserve-database}
  template:
    metadata:
      labels: {app: pixserve-database}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: pixserve}
            - {name: PGDATA, value: /data/postgres}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: pixserve, key: database-password}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          readinessProbe:
            exec: {command: [pg_isready, -h, 127.0.0.1]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
