apiVersion: v1
kind: Service
metadata:
  name: slimgate-champion
spec:
  selector:
    app.kubernetes.io/name: slimgate-champion
  ports:
    - port: 5001
---
# The server has no login, so only pods of this namespace reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slimgate-champion
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: slimgate-champion
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
      ports:
        - port: 5001
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slimgate-champion
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0}  # A version that does not load leaves the old one serving.
  selector:
    matchLabels:
      app.kubernetes.io/name: slimgate-champion
  template:
    metadata:
      labels:
        app.kubernetes.io/name: slimgate-champion
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:  # The follower asks for a GPU while the champion is made for one.
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          image: slimgate-serving
          command: [slimgate, serve, --host=0.0.0.0, --port=5001]
          args: ["models:/$(MODEL)$(VERSION)"]
          envFrom:
            - configMapRef: {name: slimgate-serving}
            - secretRef: {name: slimgate-credentials, optional: true}
          env:
            - name: VERSION
              value: "@champion"  # The follower puts its number here.
          ports:
            - containerPort: 5001
          startupProbe:
            httpGet: {path: /health, port: 5001}
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: 5001}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: 5001}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
