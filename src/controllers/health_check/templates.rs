//! Reads the templates from which owners create Machines. A change to a template resets the remediation back-off.

use capstan_api::contract::{ExternalLookup, WholeObject};
use capstan_api::names::condition::HEALTH_CHECK_SUCCEEDED;
use capstan_api::names::group;
use capstan_api::{
    Key, Machine, MachineDeployment, MachinePool, MachineSet, MachineSpec, MetaExt, ObjectRef,
};
use capstan_runtime::{View, Wait};
use serde_json::json;

use super::backoff::OpenRemediations;
use super::owners::owner_of;
use super::{Observed, outage};
use crate::shared::ClusterApiView;
use crate::shared::digest::digest_of;

/// A digest of the template of each owner that exists and has a remediation due or under way.
#[derive(Default)]
pub(super) struct TemplateDigests(pub Vec<(ObjectRef, String)>);

impl TemplateDigests {
    pub(super) async fn observe(view: &View, observed: &Observed) -> Result<Self, Wait> {
        let failed = observed.targets().filter(|it| it.status.conditions.is_false(HEALTH_CHECK_SUCCEEDED));
        let owners = (failed.map(owner_of)).chain(OpenRemediations::of(&observed.check).owners()).chain(
            observed
                .cluster
                .as_deref()
                .and_then(outage::OutageRecord::of)
                .and_then(outage::OutageRecord::probed_owner),
        );
        let mut templates = Self::default();
        for owner in owners.collect::<Vec<ObjectRef>>() {
            if templates.of(&owner).is_none() {
                let key = observed.check.metadata.key().sibling(&owner.name);
                templates.0.extend(read_digest(view, &key, &owner).await?.map(|digest| (owner, digest)));
            }
        }
        Ok(templates)
    }

    pub(super) fn of(&self, owner: &ObjectRef) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == owner).map(|(_, digest)| digest.as_str())
    }
}

/// Returns `None` if the owner does not exist, and an empty digest if it has no template that can be read. An owner of
/// any other kind is taken to be a control plane.
async fn read_digest(view: &View, key: &Key, owner: &ObjectRef) -> Result<Option<String>, Wait> {
    Ok(match (owner.api_group.as_str(), owner.kind.as_str()) {
        (group::CORE, "MachineDeployment") => {
            view.get_parent::<MachineDeployment>(key).await?.map(|it| digest(&it.spec.set.template.spec))
        }
        (group::CORE, "MachineSet") => {
            view.get_parent::<MachineSet>(key).await?.map(|it| digest(&it.spec.template.spec))
        }
        (group::CORE, "MachinePool") => {
            view.get::<MachinePool>(key).await?.map(|it| digest(&it.spec.template.spec))
        }
        (group::CORE, "Machine") => view.get::<Machine>(key).await?.map(|_| String::new()),
        _ => match view.external::<WholeObject>(&key.namespace, owner).await? {
            ExternalLookup::Found(mut control_plane) => {
                let mut spec = control_plane.fields.0["spec"].take();
                if let Some(fields) = spec.as_object_mut() {
                    fields.remove("replicas");
                }
                Some(digest_of(spec))
            }
            ExternalLookup::Absent(..) => None,
            ExternalLookup::Unusable(_) => Some(String::new()),
        },
    })
}

/// The data Secret's name counts only if there is no bootstrap config, because a MachinePool's bootstrap provider may
/// rename the Secret without any change by the user.
fn digest(spec: &MachineSpec) -> String {
    let MachineSpec { version, bootstrap, infrastructure_ref, failure_domain, .. } = spec;
    let data = bootstrap.data_secret_name.as_ref().filter(|_| bootstrap.config_ref.is_none());
    digest_of(json!([version, bootstrap.config_ref, data, infrastructure_ref, failure_domain]))
}
