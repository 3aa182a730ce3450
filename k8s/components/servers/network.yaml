# Only pods of this namespace reach the servers. MLflow has no login of its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slimgate-servers
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: slimgate-servers
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
      ports:
        - port: 3306
        - port: 5000
        - port: 8080
