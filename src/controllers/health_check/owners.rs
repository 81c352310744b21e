//! Who replaces a Machine, and from what.

use capstan_api::contract::{ExternalLookup, Whole};
use capstan_api::names::condition::HEALTH_CHECK_SUCCEEDED;
use capstan_api::names::{group, label};
use capstan_api::{
    Key, Machine, MachineDeployment, MachinePool, MachineSet, MachineSpec, MetaExt, ObjectRef, Resource,
    Timestamp,
};
use capstan_runtime::{View, Wait};
use serde_json::json;

use super::ledger::Ledger;
use super::{Observed, outage};
use crate::shared::ClusterApiView;
use crate::shared::digest::digest_of;

/// A deployment stands for all its sets. A Machine that nothing controls stands for itself.
pub(super) fn owner_of(machine: &Machine) -> ObjectRef {
    let metadata = &machine.metadata;
    let (api_group, kind, name) = match (metadata.controller(), metadata.label(label::DEPLOYMENT_NAME)) {
        (Some(set), Some(deployment)) if MachineSet::KIND.is_kind_of(set) => {
            (group::CORE, MachineDeployment::KIND.name.to_string(), deployment)
        }
        (Some(other), _) => {
            (other.api_version.split('/').next().unwrap_or_default(), other.kind.clone(), other.name.as_str())
        }
        (None, _) => (group::CORE, Machine::KIND.name.to_string(), metadata.name()),
    };
    ObjectRef { api_group: api_group.to_owned(), kind, name: name.to_owned() }
}

pub(super) fn born(machine: &Machine) -> Timestamp {
    machine.metadata.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}

/// When the owner's newest Machine was made, so that any later one is a replacement. This is the API server's time,
/// which counts whole seconds, so the error gives the end of one that is not over.
pub(super) fn last_birth(observed: &Observed, owner: &ObjectRef) -> Result<Timestamp, Timestamp> {
    let family = observed.machines.iter().filter(|machine| owner_of(machine) == *owner);
    let last = family.map(|machine| born(machine)).max().unwrap_or(Timestamp::UNIX_EPOCH);
    match Timestamp::from_second(last.as_second() + 1) {
        Ok(end) if observed.now < end => Err(end),
        _ => Ok(last),
    }
}

/// A digest of what new Machines are made from, for each owner that exists and has a repair due or under way.
#[derive(Default)]
pub(super) struct Templates(pub Vec<(ObjectRef, String)>);

impl Templates {
    pub(super) async fn observe(view: &View, observed: &Observed) -> Result<Self, Wait> {
        let failed = observed.targets().filter(|it| it.status.conditions.is_false(HEALTH_CHECK_SUCCEEDED));
        let owners = (failed.map(owner_of)).chain(Ledger::of(&observed.check).owners()).chain(
            observed.cluster.as_deref().and_then(outage::Record::of).and_then(outage::Record::probed_owner),
        );
        let mut templates = Self::default();
        for owner in owners.collect::<Vec<ObjectRef>>() {
            if templates.of(&owner).is_none() {
                let key = observed.check.metadata.key().sibling(&owner.name);
                templates.0.extend(read(view, &key, &owner).await?.map(|digest| (owner, digest)));
            }
        }
        Ok(templates)
    }

    pub(super) fn of(&self, owner: &ObjectRef) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == owner).map(|(_, digest)| digest.as_str())
    }
}

async fn read(view: &View, key: &Key, owner: &ObjectRef) -> Result<Option<String>, Wait> {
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
        _ => match view.external::<Whole>(&key.namespace, owner).await? {
            ExternalLookup::Found(mut control_plane) => {
                let mut spec = control_plane.fields.0["spec"].take();
                spec.as_object_mut().map(|fields| fields.remove("replicas"));
                Some(digest_of(spec))
            }
            ExternalLookup::Absent(..) => None,
            ExternalLookup::Unusable(_) => Some(String::new()),
        },
    })
}

/// A pool's data Secret may be renamed by its bootstrap provider, with no change by the user.
fn digest(spec: &MachineSpec) -> String {
    let MachineSpec { version, bootstrap, infrastructure_ref, failure_domain, .. } = spec;
    let data = bootstrap.data_secret_name.as_ref().filter(|_| bootstrap.config_ref.is_none());
    digest_of(json!([version, bootstrap.config_ref, data, infrastructure_ref, failure_domain]))
}
