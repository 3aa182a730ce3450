# Serves a model's champion with MLflow's own server, and follows promotions and rollbacks. See docs/serving.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - server.yaml
  - follower.yaml
configMapGenerator:
  - name: slimgate-serving
    literals:
      - MODEL=quickstart
      - MLFLOW_TRACKING_URI=http://slimgate-mlflow:5000
      - MLFLOW_DISABLE_TELEMETRY=true
