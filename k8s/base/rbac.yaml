# Steps need nothing of Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: slimgate-step
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: slimgate-orchestrator
---
# Starts and watches a Job for each step.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slimgate-orchestrator
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: slimgate-orchestrator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: slimgate-orchestrator
subjects:
  - kind: ServiceAccount
    name: slimgate-orchestrator
---
# Bind this to the people, or the CI, who start runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slimgate-submitter
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, delete]
  - apiGroups: [batch]
    resources: [cronjobs]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/log, services, serviceaccounts, persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [slimgate-zenml]
    verbs: [get]
