//! What differs between ControlPlane and KubeadmControlPlane. One planner serves both kinds, and sees either as a
//! ControlPlane.

use std::sync::Arc;

use capstan_api::names::{annotation, finalizer};
use capstan_api::{
    CertificateExpiries, Cluster, ControlPlane, ControlPlaneStatus, Key, Kind, KubeadmControlPlane, MetaExt,
    ObjectRef, Owner, Resource,
};
use capstan_runtime::{View, Wait};

use crate::shared::replica::FieldManagers;
use crate::shared::restore::RestorableParent;

/// What the planner needs to know of the reconciled object's real kind.
pub(crate) struct ControlPlaneKind {
    pub api_kind: Kind,
    /// The controller reference that the control plane puts on its Machines and Secrets.
    pub owner: Owner,
    pub finalizer: &'static str,
    /// The pre-terminate hook that keeps a deleted Machine's host running until its etcd member is removed.
    pub hook: &'static str,
    pub managers: FieldManagers,
}

impl ControlPlaneKind {
    /// A KubeadmControlPlane's objects may come from Cluster API's manager, or be handed back to it. So they must have
    /// exactly the form that Cluster API gives them.
    pub(super) fn is_kubeadm_control_plane(&self) -> bool {
        self.api_kind == KubeadmControlPlane::KIND
    }
}

/// Converts between the reconciled object and the ControlPlane that the planner sees.
pub(super) trait ControlPlaneResource: RestorableParent {
    const CONTROLLER: &'static str;

    fn control_plane_kind(&self) -> ControlPlaneKind;
    fn to_control_plane(this: &Arc<Self>) -> Arc<ControlPlane>;
    /// This object with the metadata and status of `planned`. The planner never changes the spec.
    fn with_planned(&self, planned: ControlPlane) -> Self;
}

impl ControlPlaneResource for ControlPlane {
    const CONTROLLER: &'static str = "controlplane";

    fn control_plane_kind(&self) -> ControlPlaneKind {
        ControlPlaneKind {
            api_kind: Self::KIND,
            owner: Owner::of(self).controlling(),
            finalizer: finalizer::CONTROL_PLANE,
            hook: annotation::ETCD_HOOK,
            managers: FieldManagers {
                main: "capstan-controlplane",
                metadata: "capstan-controlplane-metadata",
            },
        }
    }

    fn to_control_plane(this: &Arc<Self>) -> Arc<ControlPlane> {
        this.clone()
    }

    fn with_planned(&self, planned: ControlPlane) -> Self {
        planned
    }
}

impl ControlPlaneResource for KubeadmControlPlane {
    const CONTROLLER: &'static str = "kubeadmcontrolplane";

    fn control_plane_kind(&self) -> ControlPlaneKind {
        ControlPlaneKind {
            api_kind: Self::KIND,
            owner: Owner::of(self).controlling(),
            finalizer: finalizer::KUBEADM_CONTROL_PLANE,
            hook: annotation::KUBEADM_HOOK,
            managers: FieldManagers {
                main: "capi-kubeadmcontrolplane",
                metadata: "capi-kubeadmcontrolplane-metadata",
            },
        }
    }

    fn to_control_plane(this: &Arc<Self>) -> Arc<ControlPlane> {
        Arc::new(ControlPlane::from(&**this))
    }

    fn with_planned(&self, planned: ControlPlane) -> Self {
        // This kind's schema has no field for the expiry dates. The API server would drop them, and every reconcile
        // would send them again.
        let status =
            ControlPlaneStatus { certificates_expiry: CertificateExpiries::default(), ..planned.status };
        Self { metadata: planned.metadata, spec: self.spec.clone(), status }
    }
}

/// The Cluster's control plane, if it exists and is a ControlPlane or a KubeadmControlPlane.
pub(super) async fn find(
    view: &View,
    cluster: &Cluster,
) -> Result<Option<(Arc<ControlPlane>, ControlPlaneKind)>, Wait> {
    async fn of_kind<K: ControlPlaneResource>(
        view: &View,
        key: &Key,
    ) -> Result<Option<(Arc<ControlPlane>, ControlPlaneKind)>, Wait> {
        Ok(view.get::<K>(key).await?.map(|found| (K::to_control_plane(&found), found.control_plane_kind())))
    }
    let Some(reference) = &cluster.spec.control_plane_ref else { return Ok(None) };
    let key = cluster.metadata.key().sibling(&reference.name);
    if is::<ControlPlane>(reference) {
        of_kind::<ControlPlane>(view, &key).await
    } else if is::<KubeadmControlPlane>(reference) {
        of_kind::<KubeadmControlPlane>(view, &key).await
    } else {
        Ok(None)
    }
}

/// Whether the reference is to a ControlPlane or a KubeadmControlPlane, and not to a provider's kind.
pub fn is_built_in_kind(reference: &ObjectRef) -> bool {
    is::<ControlPlane>(reference) || is::<KubeadmControlPlane>(reference)
}

fn is<K: ControlPlaneResource>(reference: &ObjectRef) -> bool {
    reference.api_group == K::KIND.group && reference.kind == K::KIND.name
}
