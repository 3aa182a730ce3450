apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: slimgate-s3
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 200Gi
---
apiVersion: v1
kind: Service
metadata:
  name: slimgate-s3
spec:
  selector:
    app.kubernetes.io/name: slimgate-s3
  ports:
    - port: 8333
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: slimgate-s3
spec:
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: slimgate-s3
  template:
    metadata:
      labels:
        app.kubernetes.io/name: slimgate-s3
        app.kubernetes.io/part-of: slimgate-storage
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
          image: chrislusf/seaweedfs:4.18
          command: [weed, server]
          args:
            - -dir=/data
            # Only the S3 port asks for keys, so the others stay inside the pod.
            - -ip=127.0.0.1
            - -ip.bind=127.0.0.1
            - -s3
            - -s3.ip.bind=0.0.0.0
            - -s3.port.iceberg=0
            - -master.telemetry=false
            - -master.volumeSizeLimitMB=1024
            - -volume.max=0
          env:
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef: {name: slimgate-credentials, key: AWS_ACCESS_KEY_ID}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef: {name: slimgate-credentials, key: AWS_SECRET_ACCESS_KEY}
          ports:
            - containerPort: 8333
          startupProbe:
            httpGet: {path: /healthz, port: 8333}
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: 8333}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8333}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: slimgate-s3}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slimgate-storage
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: slimgate-storage
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
      ports:
        - port: 8333
