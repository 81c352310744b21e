# The webhooks that keep deletions in order: see docs/concepts/deletion.md. The chart, the sandbox and the integration tests add
# each entry's client configuration. The API server evaluates `matchConditions` itself, so an outage of the manager
# affects no other request.

# A cluster's parts, when Kubernetes' own controllers delete them, and those that stand for hosts, when anyone but
# Capstan does.
- name: parts.guard.capstan.cluster.x-k8s.io
  failurePolicy: Fail
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [DELETE], scope: Namespaced}
  objectSelector:
    matchExpressions:
      - {key: cluster.x-k8s.io/cluster-name, operator: Exists}
  matchConditions:
    - name: is-not-capstan
      expression: "!request.userInfo.username.endsWith(':capi-manager')"
    - name: may-be-too-early
      expression: >-
        request.userInfo.username in [
          'system:serviceaccount:kube-system:generic-garbage-collector',
          'system:serviceaccount:kube-system:namespace-controller',
          'system:kube-controller-manager'
        ]
        ? request.kind.kind in ['Machine', 'Secret']
          || oldObject.metadata.?ownerReferences.orValue([]).exists(o, o.apiVersion.startsWith('cluster.x-k8s.io/'))
        : oldObject.metadata.?ownerReferences.orValue([]).exists(o,
          o.apiVersion.startsWith('cluster.x-k8s.io/') && (o.kind in ['Machine', 'MachinePool']
          || o.kind == 'Cluster' && !(request.kind.group in ['', 'cluster.x-k8s.io'])))

# Secrets and ConfigMaps need no label to belong to a resource set or a Cluster, as a provider's credentials may.
- name: resources.guard.capstan.cluster.x-k8s.io
  failurePolicy: Fail
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [configmaps, secrets], operations: [DELETE], scope: Namespaced}
  matchConditions:
    - name: is-the-garbage-collector
      expression: >-
        request.userInfo.username in [
          'system:serviceaccount:kube-system:generic-garbage-collector', 'system:kube-controller-manager'
        ]
    - name: belongs-to-a-set-or-a-cluster
      expression: >-
        oldObject.metadata.?ownerReferences.orValue([]).exists(o,
        o.apiVersion.contains('cluster.x-k8s.io/') && o.kind in ['Cluster', 'ClusterResourceSet'])

# All else in a namespace that is being deleted, such as a provider's credentials and the manager's own RoleBindings.
# This matches every namespace, so it must not stop their deletion while the manager is down. Pods are left out because
# Kubernetes deletes nothing else until they are gone.
- name: namespaces.guard.capstan.cluster.x-k8s.io
  failurePolicy: Ignore
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [DELETE], scope: Namespaced}
  matchConditions:
    - name: is-the-namespace-controller
      expression: >-
        request.userInfo.username == 'system:serviceaccount:kube-system:namespace-controller'
        || (request.userInfo.username == 'system:kube-controller-manager' && request.?name.orValue('') == '')
    - name: may-be-needed
      expression: "!(request.kind.kind in ['Pod', 'Event'])"

- name: orphans.guard.capstan.cluster.x-k8s.io
  failurePolicy: Fail
  rules:
    - apiGroups: [cluster.x-k8s.io]
      apiVersions: [v1beta2]
      resources: [clusters, machines, machinepools]
      operations: [DELETE]
      scope: Namespaced
  matchConditions:
    - name: asks-to-keep-the-dependents
      expression: >-
        request.options.?propagationPolicy.orValue('') == 'Orphan' || request.options.?orphanDependents.orValue(false)

# Providers create such objects all the time, and must not depend on the manager for it.
- name: owners.guard.capstan.cluster.x-k8s.io
  failurePolicy: Ignore
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [CREATE], scope: Namespaced}
  objectSelector:
    matchExpressions:
      - {key: cluster.x-k8s.io/cluster-name, operator: Exists}
  matchConditions:
    - name: is-not-capstan
      expression: "!request.userInfo.username.endsWith(':capi-manager')"
    - name: has-an-owner-of-cluster-api
      expression: object.metadata.?ownerReferences.orValue([]).exists(o, o.apiVersion.contains('cluster.x-k8s.io/'))
