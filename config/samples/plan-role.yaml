# An account for running `capstan plan` on pull requests. It can read no Secret, and can change nothing.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: capstan-plan
  namespace: default
---
# RBAC cannot tell a dry run from a real write, so this policy refuses the account's real writes. It comes first, so that
# it is in force before the account has any rights.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capstan-plan
spec:
  matchConstraints:
    resourceRules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"], operations: [CREATE, UPDATE]}
  matchConditions:
  - name: is-the-account
    expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:capstan-plan$')
  validations:
  - expression: request.dryRun
    message: this account may only send dry runs
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capstan-plan
spec:
  policyName: capstan-plan
  validationActions: [Deny]
---
# This is all that it needs while nothing changes. Add the group of any provider that has its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capstan-plan-read
rules:
- apiGroups:
  - cluster.x-k8s.io
  - addons.cluster.x-k8s.io
  - bootstrap.cluster.x-k8s.io
  - capstan.cluster.x-k8s.io
  - controlplane.cluster.x-k8s.io
  - infrastructure.cluster.x-k8s.io
  - ipam.cluster.x-k8s.io
  - runtime.cluster.x-k8s.io
  resources: ["*"]
  verbs: [get, list, watch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get, list, watch]
---
# For the dry runs of the objects that change, in the files or through a topology. A RoleBinding can limit this to the
# namespaces that the repository manages.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capstan-plan-dry-run
rules:
- apiGroups: [cluster.x-k8s.io]
  resources: [clusterclasses, clusters, machinedeployments, machinedrainrules, machinehealthchecks, machinepools, machinesets]
  verbs: [create, patch]
- apiGroups: [capstan.cluster.x-k8s.io]
  resources: [etcdsnapshotpolicies, fleetpolicies, rolloutplans]
  verbs: [create, patch]
- apiGroups:
  - addons.cluster.x-k8s.io
  - bootstrap.cluster.x-k8s.io
  - controlplane.cluster.x-k8s.io
  - infrastructure.cluster.x-k8s.io
  resources: ["*"]
  verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capstan-plan-read
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capstan-plan-read}
subjects:
- kind: ServiceAccount
  name: capstan-plan
  namespace: default
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capstan-plan-dry-run
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capstan-plan-dry-run}
subjects:
- kind: ServiceAccount
  name: capstan-plan
  namespace: default
