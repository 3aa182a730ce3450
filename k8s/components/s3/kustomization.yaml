# Object storage by SeaweedFS, on one volume. Its keys are those in the Secret slimgate-credentials.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - seaweedfs.yaml
configMapGenerator:
  - name: slimgate-storage
    behavior: merge
    literals:
      - AWS_ENDPOINT_URL=http://slimgate-s3:8333
