# Most writes to a fleet are Capstan's own updates of Machines and MachineSets: it resizes a set, copies a provider ID, or
# removes a finalizer. The admission rules have nothing to default or to check in those, so the API server makes no
# webhook call for them. The chart, the sandbox and the integration tests add these conditions to those kinds' webhooks,
# and put in the manager's namespace, because a tenant can give a ServiceAccount of its own the same name.
kinds: [machine, machineset]
matchConditions:
  - name: is-not-a-routine-update-by-capstan
    expression: >-
      request.operation != 'UPDATE' || request.userInfo.username != 'system:serviceaccount:$NAMESPACE:capi-manager'
      || object.metadata.?labels != oldObject.metadata.?labels
      || [object, oldObject].exists(side, side.?spec.orValue({}).exists(field,
      !(field in ['bootstrap', 'failureDomain', 'providerID', 'replicas'])
      && object.?spec[?field] != oldObject.?spec[?field]))
