# Pods on several nodes mount these, so the storage class must allow that. A profile can do without either.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: slimgate-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: slimgate-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
