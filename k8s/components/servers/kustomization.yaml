# ZenML and MLflow, with one MySQL for both. Their passwords come from the Secret slimgate-servers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - mysql.yaml
  - zenml.yaml
  - mlflow.yaml
  - network.yaml
configMapGenerator:
  - name: slimgate-mysql
    files: [accounts.sh]
  - name: slimgate-storage
    literals:
      - MLFLOW_ARTIFACTS_DESTINATION=s3://slimgate/mlflow
