//! The two kinds that the planner works for. It sees either as a ControlPlane.

use std::sync::Arc;

use capstan_api::names::{annotation, finalizer};
use capstan_api::{
    CertificateExpiries, Cluster, ControlPlane, ControlPlaneStatus, Key, Kind, KubeadmControlPlane, MetaExt,
    ObjectRef, Owner, Resource,
};
use capstan_runtime::{View, Wait};

use crate::shared::replica::FieldManagers;
use crate::shared::restore::Parent;

/// All that the planner knows of the kind that it works for, beside a ControlPlane's spec and status.
pub(crate) struct Face {
    pub kind: Kind,
    pub owner: Owner,
    pub finalizer: &'static str,
    /// Holds a Machine's host until its etcd member is removed.
    pub hook: &'static str,
    pub managers: FieldManagers,
}

impl Face {
    /// Cluster API's manager may have made the objects, or may get them back, so they must be as it makes them.
    pub(super) fn is_upstreams(&self) -> bool {
        self.kind == KubeadmControlPlane::KIND
    }
}

pub(super) trait Faced: Parent {
    const CONTROLLER: &'static str;

    fn face(&self) -> Face;
    fn for_planner(this: &Arc<Self>) -> Arc<ControlPlane>;
    /// With the metadata and status of `planned`. The planner changes no spec.
    fn as_planned(&self, planned: ControlPlane) -> Self;
}

impl Faced for ControlPlane {
    const CONTROLLER: &'static str = "controlplane";

    fn face(&self) -> Face {
        Face {
            kind: Self::KIND,
            owner: Owner::of(self).controlling(),
            finalizer: finalizer::CONTROL_PLANE,
            hook: annotation::ETCD_HOOK,
            managers: FieldManagers {
                main: "capstan-controlplane",
                metadata: "capstan-controlplane-metadata",
            },
        }
    }

    fn for_planner(this: &Arc<Self>) -> Arc<ControlPlane> {
        this.clone()
    }

    fn as_planned(&self, planned: ControlPlane) -> Self {
        planned
    }
}

impl Faced for KubeadmControlPlane {
    const CONTROLLER: &'static str = "kubeadmcontrolplane";

    fn face(&self) -> Face {
        Face {
            kind: Self::KIND,
            owner: Owner::of(self).controlling(),
            finalizer: finalizer::KUBEADM_CONTROL_PLANE,
            hook: annotation::KUBEADM_HOOK,
            managers: FieldManagers {
                main: "capi-kubeadmcontrolplane",
                metadata: "capi-kubeadmcontrolplane-metadata",
            },
        }
    }

    fn for_planner(this: &Arc<Self>) -> Arc<ControlPlane> {
        Arc::new(ControlPlane::from(&**this))
    }

    fn as_planned(&self, planned: ControlPlane) -> Self {
        // The schema has no place for the dates, so every pass would send them again.
        let status =
            ControlPlaneStatus { certificates_expiry: CertificateExpiries::default(), ..planned.status };
        Self { metadata: planned.metadata, spec: self.spec.clone(), status }
    }
}

/// The Cluster's control plane, if it is of one of the two kinds.
pub(super) async fn find(view: &View, cluster: &Cluster) -> Result<Option<(Arc<ControlPlane>, Face)>, Wait> {
    async fn of_kind<K: Faced>(view: &View, key: &Key) -> Result<Option<(Arc<ControlPlane>, Face)>, Wait> {
        Ok(view.get::<K>(key).await?.map(|found| (K::for_planner(&found), found.face())))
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

/// Whether it is of a kind that the planner works for, and not a provider's.
pub fn has_face(reference: &ObjectRef) -> bool {
    is::<ControlPlane>(reference) || is::<KubeadmControlPlane>(reference)
}

fn is<K: Faced>(reference: &ObjectRef) -> bool {
    reference.api_group == K::KIND.group && reference.kind == K::KIND.name
}
