//! What the topology controller's next pass would do, beyond labels and health checks.

use std::sync::Arc;

use capstan_api::names::label::{TOPOLOGY_DEPLOYMENT, TOPOLOGY_POOL};
use capstan_api::{Cluster, MachineDeployment, MachineHealthCheck, MachinePool, MetaExt, Resource};
use capstan_runtime::{View, Wait, WaitingFor};
use capstan_topology::MissingLists;

use super::{Direction, Finding, Reason};
use crate::topology::{self, Change, Pace};

pub(super) async fn changes(
    view: &View,
    cluster: &Arc<Cluster>,
    direction: Direction,
) -> Result<Vec<Finding>, Wait> {
    let missing_lists =
        if direction == Direction::HandBack { MissingLists::Fail } else { MissingLists::AreMade };
    let goal = match topology::observe_with(view, cluster, Pace::NextStep, missing_lists).await?.goal {
        None => return Ok(Vec::new()),
        Some(Ok(goal)) => goal,
        Some(Err(obstacle)) => {
            let is_final = obstacle.wait.reason == WaitingFor::ValidSpec;
            let reason = if is_final { Reason::TopologyChange } else { Reason::NotChecked };
            return Ok(vec![Finding::new(
                reason,
                format!("The topology cannot be built: {}", obstacle.wait),
            )]);
        }
    };
    let mut found: Vec<Finding> =
        goal.course.notes.iter().map(|(_, line)| Finding::new(Reason::Upgrade, line)).collect();
    for chain in &goal.chains {
        // A group that is missing has another name in each life of the Cluster, and so have its templates.
        match chain.last().filter(|main| main.live.is_none() && main.wanted.kind != MachineHealthCheck::KIND)
        {
            Some(main) => found.push(missing(main)),
            None => {
                for change in chain {
                    found.extend(judge(view, change, direction).await?);
                }
            }
        }
    }
    let groups = goal.surplus.iter().filter(|(kind, metadata)| {
        [MachineDeployment::KIND, MachinePool::KIND].contains(kind) && !metadata.is_deleting()
    });
    found.extend(groups.map(|(kind, metadata)| {
        let message =
            format!("{} {} has left the topology, and would be deleted", kind.name, metadata.name());
        Finding::new(Reason::TopologyChange, message)
    }));
    Ok(found)
}

fn missing(Change { wanted, .. }: &Change) -> Finding {
    let labels = &wanted.intent["metadata"]["labels"];
    let message = match labels[TOPOLOGY_DEPLOYMENT].as_str().or(labels[TOPOLOGY_POOL].as_str()) {
        Some(group) => format!("The {} of the topology's group {group} does not exist", wanted.kind.name),
        None => format!("The topology's {} does not exist", wanted.kind.name),
    };
    Finding::new(Reason::ObjectMissing, message)
}

async fn judge(view: &View, change: &Change, direction: Direction) -> Result<Option<Finding>, Wait> {
    let (wanted, kind) = (&change.wanted, &change.wanted.kind.name);
    let changed = |message: String| Ok(Some(Finding::new(Reason::TopologyChange, message)));
    if wanted.kind == MachineHealthCheck::KIND {
        return Ok(None);
    }
    if let Some(old) = &change.replaces {
        return changed(format!("{kind} {old} differs from what its class gives, and would be replaced"));
    }
    let Some(live) = &change.live else { return Ok(Some(missing(change))) };
    // Capstan keeps a template that others have edited, where upstream would replace it.
    let is_kept = kind.ends_with("Template");
    if wanted.intent["spec"].is_null()
        || (is_kept && direction != Direction::HandBack)
        || topology::compare(view, wanted.clone(), Some(live)).await?.is_same
    {
        return Ok(None);
    }
    let fate = if is_kept { "Cluster API would replace it" } else { "its spec would be changed" };
    changed(format!("{} differs from what its class gives, so {fate}", live.title()))
}
