# All that the manager may do. The chart, the sandbox and the integration tests grant these rules and no others.

# In each namespace that it watches. Server-side apply needs `patch`, and `create` for a new object.
fleet:
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters, clusterclasses]
    verbs: [get, list, watch, patch]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments, machinehealthchecks, machinepools, machinesets, machines]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedrainrules]
    verbs: [list, watch]
  - apiGroups: [cluster.x-k8s.io]
    resources:
      [clusters/status, machinedeployments/status, machinehealthchecks/status, machinesets/status, machinepools/status,
      machines/status, clusterclasses/status]
    verbs: [patch]
  - apiGroups: [addons.cluster.x-k8s.io]
    resources: [clusterresourcesets, clusterresourcesets/status]
    verbs: [get, list, watch, patch]
  - apiGroups: [addons.cluster.x-k8s.io]
    resources: [clusterresourcesetbindings]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [capstan.cluster.x-k8s.io]
    resources:
      - certificaterotations
      - certificaterotations/status
      - etcdrestores
      - etcdrestores/status
      - rolloutplans
      - rolloutplans/status
    verbs: [get, list, watch, patch]
  - apiGroups: [capstan.cluster.x-k8s.io]
    resources: [etcdsnapshotpolicies]
    verbs: [list, watch]
  - apiGroups: [capstan.cluster.x-k8s.io]
    resources: [classrevisions, clusterrecords]
    verbs: [get, list, watch, create, patch, delete]
  # The webhook compares a new IPAddress with its claim.
  - apiGroups: [ipam.cluster.x-k8s.io]
    resources: [ipaddressclaims]
    verbs: [get]
  # Capstan's own kinds, and those of most providers. A provider in another group brings a ClusterRole to aggregate.
  - apiGroups: [infrastructure.cluster.x-k8s.io, bootstrap.cluster.x-k8s.io, controlplane.cluster.x-k8s.io]
    resources: ["*"]
    verbs: [get, list, watch, create, patch, delete]
  # For `blockOwnerDeletion`, where the API server runs OwnerReferencesPermissionEnforcement.
  - apiGroups: [cluster.x-k8s.io, bootstrap.cluster.x-k8s.io, controlplane.cluster.x-k8s.io]
    resources: ["*/finalizers"]
    verbs: [update]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch, delete]
  # The lock that lets one Machine run `kubeadm init`, the resources that a ClusterResourceSet owns, and the history.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch, delete]
  # Events carry the history of Machines until it is copied to a ConfigMap.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]

# Cluster-wide. A provider's CRD says which contract it follows.
definitions:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  # These have no namespace. The manager injects their CAs and lists their handlers.
  - apiGroups: [runtime.cluster.x-k8s.io]
    resources: [extensionconfigs, extensionconfigs/status]
    verbs: [get, list, watch, patch]
  - apiGroups: [capstan.cluster.x-k8s.io]
    resources: [fleetpolicies]
    verbs: [list, watch]
  # An ExtensionConfig or a FleetPolicy selects Clusters by their namespaces' labels.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]

# Cluster-wide, because one release keeps deletions in order for all: see guard.yaml.
guard:
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters, machines]
    verbs: [get, list]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments, machinepools, machinesets]
    verbs: [get]
  - apiGroups: [addons.cluster.x-k8s.io]
    resources: [clusterresourcesets]
    verbs: [get]

# Cluster-wide, because a Lease is also held in a namespace that may appear later. The chart fills in the names.
leases:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: []
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: []
    verbs: [get]

# Cluster-wide, for --clusterctl-inventory.
inventory:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [providers.clusterctl.cluster.x-k8s.io]
    verbs: [get, create, patch]
  - apiGroups: [clusterctl.cluster.x-k8s.io]
    resources: [providers]
    verbs: [list, watch]
  - apiGroups: [clusterctl.cluster.x-k8s.io]
    resources: [providers]
    resourceNames: [cluster-api, bootstrap-kubeadm, control-plane-kubeadm]
    verbs: [get, create, patch, delete]

# Cluster-wide, to check who asks for /metrics.
metrics:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]

# Cluster-wide, if it issues its own serving certificate.
injection:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [capi-mutating-webhook-configuration, capi-validating-webhook-configuration]
    verbs: [get, patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: &converted
      - clusterclasses.cluster.x-k8s.io
      - clusters.cluster.x-k8s.io
      - machinedeployments.cluster.x-k8s.io
      - machinedrainrules.cluster.x-k8s.io
      - machinehealthchecks.cluster.x-k8s.io
      - machinepools.cluster.x-k8s.io
      - machines.cluster.x-k8s.io
      - machinesets.cluster.x-k8s.io
      - clusterresourcesetbindings.addons.cluster.x-k8s.io
      - clusterresourcesets.addons.cluster.x-k8s.io
      - kubeadmconfigs.bootstrap.cluster.x-k8s.io
      - kubeadmconfigtemplates.bootstrap.cluster.x-k8s.io
      - kubeadmcontrolplanes.controlplane.cluster.x-k8s.io
      - kubeadmcontrolplanetemplates.controlplane.cluster.x-k8s.io
      - ipaddressclaims.ipam.cluster.x-k8s.io
      - ipaddresses.ipam.cluster.x-k8s.io
      - extensionconfigs.runtime.cluster.x-k8s.io
    verbs: [patch]

# Cluster-wide, unless it watches one namespace: to migrate the objects that are stored in an old API version, and to
# record that in their CRDs. `fleet` covers the other kinds.
migration:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions, customresourcedefinitions/status]
    resourceNames: *converted
    verbs: [patch]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedrainrules]
    verbs: [get, patch]
  - apiGroups: [ipam.cluster.x-k8s.io]
    resources: [ipaddresses, ipaddressclaims]
    verbs: [get, list, patch]
  - apiGroups: [ipam.cluster.x-k8s.io]
    resources: [ipaddressclaims/status]
    verbs: [patch]

# In its own namespace, if it issues its own serving certificate. RBAC cannot limit `create` to a name.
certificate:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [capi-webhook-service-cert]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]

# In its own namespace, if it has shards: their Leases, and the one with which a shard claims each namespace.
shards:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, patch, delete]
