# The admission policies behind a FleetPolicy's deletionProtection: see docs/concepts/fleet-policies.md. The API server
# evaluates them itself, so they hold while the manager is down. The chart and the sandbox make a ValidatingAdmissionPolicy
# and its binding from each entry.
#
# Each is evaluated once for each parameter, and not at all if there is none. They fail open, because the API server
# would otherwise refuse every deletion that they match as soon as the parameters' CRD was missing.

- name: clusters
  # The records in the namespace of the request. A request for a Namespace counts as being in it.
  selector:
    matchExpressions:
      - {key: capstan.cluster.x-k8s.io/deletion-protected, operator: Exists}
  spec:
    failurePolicy: Ignore
    paramKind: {apiVersion: capstan.cluster.x-k8s.io/v1alpha1, kind: ClusterRecord}
    matchConstraints:
      resourceRules:
        - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [DELETE], scope: Namespaced}
        - {apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [DELETE]}
      # These are deleted all the time, and are never protected.
      excludeResourceRules:
        - {apiGroups: [""], apiVersions: ["*"], resources: [pods, events, configmaps], operations: [DELETE]}
        - {apiGroups: [cluster.x-k8s.io], apiVersions: ["*"], resources: [machines, machinesets], operations: [DELETE]}
        - {apiGroups: [bootstrap.cluster.x-k8s.io, events.k8s.io], apiVersions: ["*"], resources: ["*"], operations: [DELETE]}
    matchConditions:
      - name: is-protected
        expression: >-
          (request.kind.group == '' && request.kind.kind == 'Namespace')
          || request.kind.group + '/' + request.kind.kind + '/' + oldObject.metadata.name in params.spec.protectedObjects
      # It deletes the parts of a Cluster whose deletion has been allowed, and may not delete Clusters.
      - name: is-not-capstan
        expression: "request.kind.kind in ['Cluster', 'Namespace'] || !request.userInfo.username.endsWith(':capi-manager')"
    variables:
      - name: annotations
        expression: oldObject.metadata.?annotations.orValue({})
      - name: isCluster
        expression: request.kind.group == 'cluster.x-k8s.io' && request.kind.kind == 'Cluster'
      - name: isConfirmed
        expression: >-
          variables.isCluster
          && variables.annotations[?'capstan.cluster.x-k8s.io/confirm-deletion'].orValue('') == oldObject.metadata.uid
      # clusterctl pauses the Cluster, and annotates each object that it has copied.
      - name: isMoved
        expression: >-
          'clusterctl.cluster.x-k8s.io/delete-for-move' in variables.annotations && request.kind.kind != 'Namespace'
          && (!variables.isCluster || oldObject.spec.?paused.orValue(false))
    validations:
      - expression: variables.isConfirmed || variables.isMoved
        reason: Forbidden
        message: a ClusterRecord in this namespace protects it from deletion
        messageExpression: >-
          'a FleetPolicy protects Cluster ' + params.metadata.name + ' and all that it depends on. To confirm its deletion, run:
          kubectl annotate cluster ' + params.metadata.name + ' -n ' + params.metadata.namespace
          + ' capstan.cluster.x-k8s.io/confirm-deletion=' + params.metadata.ownerReferences[0].uid

- name: definitions
  selector: {}
  spec:
    failurePolicy: Ignore
    paramKind: {apiVersion: capstan.cluster.x-k8s.io/v1alpha1, kind: FleetPolicy}
    matchConstraints:
      resourceRules:
        - {apiGroups: [apiextensions.k8s.io], apiVersions: [v1], resources: [customresourcedefinitions], operations: [DELETE]}
        - {apiGroups: [capstan.cluster.x-k8s.io], apiVersions: ["*"], resources: [fleetpolicies], operations: [DELETE]}
    matchConditions:
      - name: protects
        expression: params.spec.?deletionProtection.orValue(false) == true
      # A prune that takes a policy together with its Clusters must not lift their protection.
      - name: is-protected
        expression: >-
          request.kind.kind == 'FleetPolicy'
          ? oldObject.metadata.name == params.metadata.name && oldObject.spec.?deletionProtection.orValue(false)
          : oldObject.metadata.name.endsWith('.cluster.x-k8s.io')
    validations:
      - expression: >-
          oldObject.metadata.?annotations[?'capstan.cluster.x-k8s.io/confirm-deletion'].orValue('') == oldObject.metadata.uid
        reason: Forbidden
        messageExpression: >-
          'FleetPolicy ' + params.metadata.name + ' has deletionProtection. To confirm this deletion, run: kubectl annotate '
          + request.resource.resource + ' ' + oldObject.metadata.name
          + ' capstan.cluster.x-k8s.io/confirm-deletion=' + oldObject.metadata.uid
