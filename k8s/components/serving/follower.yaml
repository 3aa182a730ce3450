apiVersion: v1
kind: ServiceAccount
metadata:
  name: slimgate-follower
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slimgate-follower
rules:
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [slimgate-champion]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: slimgate-follower
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: slimgate-follower
subjects:
  - kind: ServiceAccount
    name: slimgate-follower
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: slimgate-follower
spec:
  schedule: "* * * * *"
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 300
      template:
        spec:
          serviceAccountName: slimgate-follower
          restartPolicy: Never
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: main
              image: slimgate
              command: [python, -m, slimgate.pipelines.cluster.follower, $(MODEL), $(NAMESPACE), slimgate-champion]
              envFrom:
                - configMapRef: {name: slimgate-serving}
                - secretRef: {name: slimgate-credentials, optional: true}
              env:
                - name: NAMESPACE
                  valueFrom:
                    fieldRef: {fieldPath: metadata.namespace}
              resources:
                requests: {cpu: 100m, memory: 256Mi}
                limits: {memory: 1Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
