# What every run needs: accounts, rights and volumes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - volumes.yaml
