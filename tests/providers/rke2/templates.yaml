apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: Metal3MachineTemplate
metadata: {name: servers}
spec:
  template:
    spec:
      hostSelector:
        matchLabels: {role: server}
      image:
        url: http://127.0.0.1:1/host.raw
        checksum: http://127.0.0.1:1/host.raw.sha256
        checksumType: sha256
        diskFormat: raw
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: Metal3MachineTemplate
metadata: {name: agents}
spec:
  template:
    spec:
      hostSelector:
        matchLabels: {role: agent}
      image:
        url: http://127.0.0.1:1/host.raw
        checksum: http://127.0.0.1:1/host.raw.sha256
        checksumType: sha256
        diskFormat: raw
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: RKE2ConfigTemplate
metadata: {name: agents}
spec:
  template:
    spec: {gzipUserData: false}
