# ZenML and MLflow in the cluster, and a bucket of yours.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: slimgate
resources:
  - ../../base
components:
  - ../../components/namespace
  - ../../components/servers
images:
  - name: slimgate
    newName: registry.example.com/slimgate
    newTag: 0.1.0
patches:
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: slimgate-storage
      data:
        MLFLOW_ARTIFACTS_DESTINATION: s3://your-bucket/mlflow
