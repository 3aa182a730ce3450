# Serves a model's champion, and follows promotions and rollbacks.
# The overlay makes the ConfigMap slimgate-serving, as docs/serving.md shows.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - server.yaml
  - follower.yaml
