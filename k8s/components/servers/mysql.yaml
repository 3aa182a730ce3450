apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: slimgate-mysql
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: v1
kind: Service
metadata:
  name: slimgate-mysql
spec:
  selector:
    app.kubernetes.io/name: slimgate-mysql
  ports:
    - port: 3306
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slimgate-mysql
spec:
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: slimgate-mysql
  template:
    metadata:
      labels:
        app.kubernetes.io/name: slimgate-mysql
        app.kubernetes.io/part-of: slimgate-servers
        sidecar.istio.io/inject: "false"  # Kubeflow's steps have none, and Istio would turn them away.
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: mysql:8.0.43
          # With a binary log, only root could create MLflow's triggers.
          args: [--skip-log-bin, --mysqlx=OFF, --datadir=/var/lib/mysql/data]
          env:
            - name: MYSQL_ROOT_PASSWORD
              valueFrom:
                secretKeyRef: {name: slimgate-servers, key: mysql-root}
            - name: ZENML_DATABASE_PASSWORD
              valueFrom:
                secretKeyRef: {name: slimgate-servers, key: mysql-zenml}
            - name: MLFLOW_DATABASE_PASSWORD
              valueFrom:
                secretKeyRef: {name: slimgate-servers, key: mysql-mlflow}
          ports:
            - containerPort: 3306
          startupProbe:
            tcpSocket: {port: 3306}
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            tcpSocket: {port: 3306}
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: 3306}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/mysql}
            - {name: accounts, mountPath: /docker-entrypoint-initdb.d}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: slimgate-mysql}
        - name: accounts
          configMap: {name: slimgate-mysql}
