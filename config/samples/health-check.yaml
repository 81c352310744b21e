# Replaces the example's workers when they fail. The timeouts are short, so that there is something to watch:
# on real hosts, allow 300 for a Node condition and 600 or more for the start.
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: demo-workers
spec:
  clusterName: demo
  selector:
    matchExpressions:
    - {key: cluster.x-k8s.io/control-plane, operator: DoesNotExist}
  checks:
    nodeStartupTimeoutSeconds: 60
    unhealthyNodeConditions:
    - {type: Ready, status: Unknown, timeoutSeconds: 20}
    - {type: Ready, status: "False", timeoutSeconds: 20}
