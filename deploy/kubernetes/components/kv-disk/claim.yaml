apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: baton-kv
spec:
  accessModes: [ReadWriteMany] # name a storageClassName that has it, if the default does not
  resources:
    requests: {storage: 24Gi}
