apiVersion: v1
kind: Service
metadata:
  name: slimgate-zenml
spec:
  selector:
    app.kubernetes.io/name: slimgate-zenml
  ports:
    - port: 8080
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slimgate-zenml
spec:
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: slimgate-zenml
  template:
    metadata:
      labels:
        app.kubernetes.io/name: slimgate-zenml
        app.kubernetes.io/part-of: slimgate-servers
        sidecar.istio.io/inject: "false"  # Kubeflow's steps have none, and Istio would turn them away.
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: zenmldocker/zenml-server:0.98.0
          command: [uvicorn, "zenml.zen_server.zen_server_api:app", --host=0.0.0.0, --port=8080, --log-level=warning]
          env:
            - name: ZENML_SERVER
              value: "true"
            - name: ZENML_SERVER_AUTO_ACTIVATE
              value: "true"
            - name: ZENML_ANALYTICS_OPT_IN
              value: "false"
            - name: ZENML_STORE_URL
              value: mysql://slimgate-mysql:3306/zenml
            - name: ZENML_STORE_USERNAME
              value: zenml
            - name: ZENML_STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: slimgate-servers, key: mysql-zenml}
            - name: ZENML_DEFAULT_USER_NAME
              value: admin
            - name: ZENML_DEFAULT_USER_PASSWORD
              valueFrom:
                secretKeyRef: {name: slimgate-servers, key: zenml-admin}
            - name: ZENML_SERVER_JWT_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: slimgate-servers, key: zenml-tokens}
          ports:
            - containerPort: 8080
          startupProbe:
            httpGet: {path: /health, port: 8080}
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: 8080}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: 8080}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
