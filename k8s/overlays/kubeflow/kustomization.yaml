# Everything, in the namespace where Kubeflow Pipelines starts your pods. That namespace exists already.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kubeflow
resources:
  - ../../base
components:
  - ../../components/servers
  - ../../components/s3
images:
  - name: slimgate
    newName: registry.example.com/slimgate
    newTag: 0.1.0
