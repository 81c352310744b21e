# For the workload cluster: ten Pods on the Nodes of machine-deployment.yaml, of which a drain may take one at a time.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 10
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      nodeSelector: {tier: web}
      containers:
      - name: web
        image: nginx:1.29
        readinessProbe:
          httpGet: {port: 80}
          # The next eviction waits this long for the last one's replacement.
          initialDelaySeconds: 3
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: web
spec:
  minAvailable: 9
  selector:
    matchLabels: {app: web}
