//! Finds what the topology controller's next reconcile would change, apart from labels and MachineHealthChecks.

use std::sync::Arc;

use capstan_api::names::label::{TOPOLOGY_DEPLOYMENT, TOPOLOGY_POOL};
use capstan_api::{Cluster, MachineDeployment, MachineHealthCheck, MachinePool, MetaExt, Resource};
use capstan_extensions::Extensions;
use capstan_runtime::{View, Wait, WaitingFor};

use super::finding::{Direction, Finding, Reason};
use crate::control_plane::ReconciledBy;
use crate::topology::{self, Change, Lookahead};

pub(super) async fn changes(
    view: &View,
    extensions: &Extensions,
    cluster: &Arc<Cluster>,
    direction: Direction,
) -> Result<Vec<Finding>, Wait> {
    let reconciled_by =
        if direction == Direction::HandBack { ReconciledBy::ClusterApi } else { ReconciledBy::Capstan };
    let state = match topology::observe_with(view, extensions, cluster, Lookahead::NextStep, reconciled_by)
        .await?
        .desired_state
    {
        None => return Ok(Vec::new()),
        Some(Ok(state)) => state,
        Some(Err(error)) => {
            let is_invalid = error.wait.reason == WaitingFor::ValidSpec;
            let reason = if is_invalid { Reason::TopologyChange } else { Reason::NotChecked };
            return Ok(vec![Finding::new(reason, format!("The topology cannot be built: {}", error.wait))]);
        }
    };
    let mut found: Vec<Finding> =
        state.upgrade_plan.notes.iter().map(|(_, line)| Finding::new(Reason::Upgrade, line)).collect();
    for chain in &state.chains {
        // If a unit's main object is missing, only that object is reported. A missing group would get a different name
        // each time the Cluster is restored or recreated, and so would its templates.
        match chain.last().filter(|main| main.live.is_none() && main.desired.kind != MachineHealthCheck::KIND)
        {
            Some(main) => found.push(missing(main)),
            None => {
                for change in chain {
                    found.extend(check_change(view, change, direction).await?);
                }
            }
        }
    }
    let groups = state.surplus.iter().filter(|(kind, metadata)| {
        [MachineDeployment::KIND, MachinePool::KIND].contains(kind) && !metadata.is_deleting()
    });
    found.extend(groups.map(|(kind, metadata)| {
        let message =
            format!("{} {} has left the topology, and would be deleted", kind.name, metadata.name());
        Finding::new(Reason::TopologyChange, message)
    }));
    Ok(found)
}

fn missing(Change { desired, .. }: &Change) -> Finding {
    let labels = &desired.intent["metadata"]["labels"];
    let message = match labels[TOPOLOGY_DEPLOYMENT].as_str().or(labels[TOPOLOGY_POOL].as_str()) {
        Some(group) => format!("The {} of the topology's group {group} does not exist", desired.kind.name),
        None => format!("The topology's {} does not exist", desired.kind.name),
    };
    Finding::new(Reason::ObjectMissing, message)
}

async fn check_change(view: &View, change: &Change, direction: Direction) -> Result<Option<Finding>, Wait> {
    let (desired, kind) = (&change.desired, &change.desired.kind.name);
    let changed = |message: String| Ok(Some(Finding::new(Reason::TopologyChange, message)));
    if desired.kind == MachineHealthCheck::KIND {
        return Ok(None);
    }
    if let Some(old) = &change.replaces {
        return changed(format!("{kind} {old} differs from what its class gives, and would be replaced"));
    }
    let Some(live) = &change.live else { return Ok(Some(missing(change))) };
    // Capstan keeps a template that someone else has edited, but Cluster API would replace it. So such a template
    // matters only for a hand-back.
    let is_template = kind.ends_with("Template");
    if desired.intent["spec"].is_null()
        || (is_template && direction != Direction::HandBack)
        || topology::compare(view, desired.clone(), Some(live)).await?.is_same
    {
        return Ok(None);
    }
    let consequence = if is_template { "Cluster API would replace it" } else { "its spec would be changed" };
    changed(format!("{} differs from what its class gives, so {consequence}", live.title()))
}
