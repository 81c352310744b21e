# Snapshots of every Cluster in the namespace. docs/concepts/etcd-snapshots.md says how to create the two Secrets.
apiVersion: capstan.cluster.x-k8s.io/v1alpha1
kind: EtcdSnapshotPolicy
metadata:
  name: all
spec:
  interval: 6h
  retention: 336h
  store:
    endpoint: http://127.0.0.1:9000
    bucket: snapshots
    credentialsSecretName: snapshot-store
  encryptionSecretName: snapshot-key
