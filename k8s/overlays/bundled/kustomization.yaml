# Everything, for an empty cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: slimgate
resources:
  - ../../base
components:
  - ../../components/namespace
  - ../../components/servers
  - ../../components/s3
images:
  - name: slimgate
    newName: registry.example.com/slimgate
    newTag: 0.1.0
