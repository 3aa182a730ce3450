# For ZenML, MLflow and a bucket that you run already.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: slimgate
resources:
  - ../../base
components:
  - ../../components/namespace
