# For a cloud role that may use the bucket.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: slimgate-mlflow
---
apiVersion: v1
kind: Service
metadata:
  name: slimgate-mlflow
spec:
  selector:
    app.kubernetes.io/name: slimgate-mlflow
  ports:
    - port: 5000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slimgate-mlflow
spec:
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: slimgate-mlflow
  template:
    metadata:
      labels:
        app.kubernetes.io/name: slimgate-mlflow
        app.kubernetes.io/part-of: slimgate-servers
        sidecar.istio.io/inject: "false"  # Kubeflow's steps have none, and Istio would turn them away.
    spec:
      serviceAccountName: slimgate-mlflow
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: slimgate  # It has MLflow, in the version of the clients. The overlay names it.
          command: [mlflow, server, --host=0.0.0.0, --port=5000, --workers=2]
          envFrom:
            - configMapRef: {name: slimgate-storage}
            - secretRef: {name: slimgate-credentials, optional: true}
          env:
            - name: DATABASE_PASSWORD
              valueFrom:
                secretKeyRef: {name: slimgate-servers, key: mysql-mlflow}
            - name: MLFLOW_BACKEND_STORE_URI
              value: mysql+pymysql://mlflow:$(DATABASE_PASSWORD)@slimgate-mysql:3306/mlflow
            - name: MLFLOW_SERVER_ALLOWED_HOSTS
              value: slimgate-mlflow:5000,localhost:*,127.0.0.1:*
            - name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION
              value: "false"
            - name: MLFLOW_SQLALCHEMYSTORE_POOL_RECYCLE
              value: "3600"
            - name: MLFLOW_DISABLE_TELEMETRY
              value: "true"
          ports:
            - containerPort: 5000
          startupProbe:
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {cpu: "2", memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
