//! What a Machine learns from its MachineSet and MachineDeployment.

use std::sync::Arc;

use capstan_api::conditions::{ConditionState, ObservedAt, Reasons};
use capstan_api::names::{condition, label, taint};
use capstan_api::{Key, Machine, MachineDeployment, MachineSet, MetaExt, Resource, version};
use capstan_runtime::{Plan, View};
use capstan_workload::Node;
use k8s_openapi::api::core::v1::Taint;

#[derive(Clone)]
pub(super) enum Lineage {
    /// The Machine is not a set's.
    Other,
    /// Its set has no deployment, or has let it go.
    Alone,
    Deployed(Arc<MachineSet>, Arc<MachineDeployment>),
    /// A parent cannot be read. That must not keep the Machine from coming up or going down.
    Unknown(String),
}

impl Lineage {
    pub(super) async fn observe(view: &View, machine: &Machine) -> Self {
        Self::read(view, machine).await.unwrap_or_else(Self::Unknown)
    }

    async fn read(view: &View, Machine { metadata, .. }: &Machine) -> Result<Self, String> {
        let set: Arc<MachineSet> = match metadata.controller() {
            Some(owner) if MachineSet::KIND.is_kind_of(owner) => {
                parent(view, metadata.key().sibling(&owner.name)).await?
            }
            None if metadata.label(label::SET_NAME).is_some() => return Ok(Self::Alone),
            _ => return Ok(Self::Other),
        };
        let Some(owner) = set.metadata.owner_of_kind(&MachineDeployment::KIND) else {
            return Ok(Self::Alone);
        };
        let deployment = parent(view, metadata.key().sibling(&owner.name)).await?;
        Ok(Self::Deployed(set, deployment))
    }

    /// Sets the UpToDate condition.
    pub(super) fn report(&self, plan: &mut Plan<Machine>, observed_at: ObservedAt) {
        let verdict = match self {
            Self::Other => return,
            Self::Alone => return plan.object.status.conditions.remove(condition::UP_TO_DATE),
            Self::Unknown(cause) => ConditionState::unknown(Reasons::UP_TO_DATE.unknown).with_message(cause),
            Self::Deployed(set, deployment) => {
                if let Some(after) =
                    deployment.spec.rollout.after.as_ref().filter(|after| after.0 > observed_at.now)
                {
                    plan.requeue_at(after.0);
                }
                up_to_date(
                    &plan.object,
                    deployment.update_for(set, observed_at.now).replaced_fields(),
                )
            }
        };
        plan.object.status.conditions.set(condition::UP_TO_DATE, verdict, observed_at);
    }

    /// Steers Pods away from a Node that a rollout will replace, so that they are not evicted twice.
    pub(super) fn taint(&self, node: &mut Node) {
        let is_outdated = match self {
            Self::Deployed(set, deployment) => set.revision() < deployment.revision(),
            Self::Alone => false,
            Self::Other | Self::Unknown(_) => return,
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

fn up_to_date(machine: &Machine, causes: &[&str]) -> ConditionState {
    let outdated = ConditionState::no(Reasons::UP_TO_DATE.no);
    let running =
        machine.status.node_info.as_ref().map(|info| &info.kubelet_version).filter(|text| !text.is_empty());
    match running.zip(machine.spec.version.as_ref()) {
        _ if !causes.is_empty() => {
            outdated.with_message(format!("The MachineDeployment has changed: {}", causes.join(", ")))
        }
        Some((running, wanted)) if !version::is_spelling_of(running, wanted) => {
            outdated.with_message(format!("The kubelet is {running}, not {wanted}"))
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
