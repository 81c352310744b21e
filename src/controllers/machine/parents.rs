//! Reads a Machine's MachineSet and MachineDeployment, which decide its UpToDate condition and whether its Node is
//! tainted as outdated.

use std::sync::Arc;

use capstan_api::conditions::{ConditionState, ObservedAt, Reasons};
use capstan_api::names::{condition, label, taint};
use capstan_api::{Key, Machine, MachineDeployment, MachineSet, MetaExt, Resource, version};
use capstan_runtime::{Plan, View};
use capstan_workload::Node;
use k8s_openapi::api::core::v1::Taint;

use crate::shared::in_place;

#[derive(Clone)]
pub(super) enum Parents {
    /// The Machine does not belong to a MachineSet.
    NotInMachineSet,
    /// The MachineSet has no MachineDeployment, or the Machine has a MachineSet's label but no controller.
    NoDeployment,
    InDeployment(Arc<MachineSet>, Arc<MachineDeployment>),
    /// A parent cannot be read, for this reason. That must not keep the Machine from being provisioned or deleted.
    Unreadable(String),
}

impl Parents {
    pub(super) async fn observe(view: &View, machine: &Machine) -> Self {
        Self::read(view, machine).await.unwrap_or_else(Self::Unreadable)
    }

    async fn read(view: &View, Machine { metadata, .. }: &Machine) -> Result<Self, String> {
        let set: Arc<MachineSet> = match metadata.controller() {
            Some(owner) if MachineSet::KIND.is_kind_of(owner) => {
                parent(view, metadata.key().sibling(&owner.name)).await?
            }
            None if metadata.label(label::SET_NAME).is_some() => return Ok(Self::NoDeployment),
            _ => return Ok(Self::NotInMachineSet),
        };
        let Some(owner) = set.metadata.owner_of_kind(&MachineDeployment::KIND) else {
            return Ok(Self::NoDeployment);
        };
        let deployment = parent(view, metadata.key().sibling(&owner.name)).await?;
        Ok(Self::InDeployment(set, deployment))
    }

    /// Sets the UpToDate condition.
    pub(super) fn set_up_to_date(&self, plan: &mut Plan<Machine>, observed_at: ObservedAt) {
        let state = match self {
            Self::NotInMachineSet => return,
            Self::NoDeployment => return plan.object.status.conditions.remove(condition::UP_TO_DATE),
            Self::Unreadable(cause) => {
                ConditionState::unknown(Reasons::UP_TO_DATE.unknown).with_message(cause)
            }
            Self::InDeployment(set, deployment) => {
                if let Some(after) =
                    deployment.spec.rollout.after.as_ref().filter(|after| after.0 > observed_at.now)
                {
                    plan.requeue_at(after.0);
                }
                up_to_date(&plan.object, deployment.update_for(set, observed_at.now).replaced_fields())
            }
        };
        plan.object.status.conditions.set(condition::UP_TO_DATE, state, observed_at);
    }

    /// Taints a Node that a rollout will replace, so that Pods avoid it and are not evicted twice.
    pub(super) fn sync_outdated_taint(&self, node: &mut Node) {
        let is_outdated = match self {
            Self::InDeployment(set, deployment) => set.revision() < deployment.revision(),
            Self::NoDeployment => false,
            Self::NotInMachineSet | Self::Unreadable(_) => return,
        };
        let taints = &mut node.spec.taints;
        if !is_outdated {
            taints.retain(|present| present.key != taint::OUTDATED_REVISION);
        } else if taints.iter().all(|present| present.key != taint::OUTDATED_REVISION) {
            let (key, effect) = (taint::OUTDATED_REVISION.to_owned(), "PreferNoSchedule".to_owned());
            taints.push(Taint { key, effect, ..Taint::default() });
        }
    }
}

async fn parent<K: Resource>(view: &View, key: Key) -> Result<Arc<K>, String> {
    let found = view.get_parent(&key).await.map_err(|wait| wait.message)?;
    found.ok_or_else(|| format!("{} {} does not exist", K::KIND.name, key.name))
}

/// `changed_fields` are the fields in which the MachineDeployment's template differs from the MachineSet's.
fn up_to_date(machine: &Machine, changed_fields: &[&str]) -> ConditionState {
    let outdated = ConditionState::no(Reasons::UP_TO_DATE.no);
    let running =
        machine.status.node_info.as_ref().map(|info| &info.kubelet_version).filter(|text| !text.is_empty());
    match running.zip(machine.spec.version.as_ref()) {
        _ if !changed_fields.is_empty() => {
            outdated.with_message(format!("The MachineDeployment has changed: {}", changed_fields.join(", ")))
        }
        _ if machine.status.conditions.is_true(condition::UPDATING) => in_place::not_while_updating(),
        Some((running, desired)) if !version::reported_matches(running, desired) => {
            outdated.with_message(format!("The kubelet is {running}, not {desired}"))
        }
        _ => ConditionState::yes(Reasons::UP_TO_DATE.yes),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::decode;

    #[test]
    fn a_kubelet_is_up_to_date_however_its_vendor_spells_the_version() {
        for (spec, kubelet, expected) in [
            ("v1.34.3", "v1.34.3", true),
            ("v1.34.3", "v1.34.3+acme", true),
            ("v1.34.3", "v1.34.3-eks-0a1b2c3", true),
            ("v1.34.3+acme.1", "v1.34.3", true),
            ("v1.34.3+k0s.0", "v1.34.3+k0s", true),
            ("v1.35.0-rc.1", "v1.35.0-rc.1+acme", true),
            ("v1.35.0-rc.1", "v1.35.0-rc.1-acme.2", true),
            ("v1.34.3", "v1.34.2+acme", false),
            ("v1.34.3", "v1.34.4", false),
            ("v1.34.3+rke2r2", "v1.34.3+rke2r1", false),
            ("v1.34.3-gke.200", "v1.34.3-gke.100", false),
            ("v1.35.0", "v1.35.0-rc.1", false),
            ("v1.35.0-rc.2", "v1.35.0-rc.1+acme", false),
            ("v1.34.3", "unknown", false),
        ] {
            let status = json!({"nodeInfo": {"kubeletVersion": kubelet}});
            let machine = decode(json!({"spec": {"version": spec}, "status": status}));
            assert_eq!(up_to_date(&machine, &[]).is_true(), expected, "{spec} and {kubelet}");
        }
    }
}
