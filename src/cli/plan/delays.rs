//! Says what a Cluster's rollouts would have to wait for. The counts are of the end state, whenever that is reached.

use capstan_api::{Cluster, MetaExt};
use capstan_controllers::shared::class_revision;
use capstan_controllers::shared::restrictions::Restrictions;
use capstan_fleet::waves;
use capstan_runtime::View;

/// `view` must show the objects as they would be after the apply.
pub(super) async fn notes(view: &View, cluster: &Cluster) -> Vec<String> {
    let restrictions = Restrictions::observe(view, Some(cluster)).await;
    let mut notes: Vec<String> = Vec::new();
    if let Some(wait) = &restrictions.unreadable {
        notes.push(format!("It is not known whether a RolloutPlan delays this: {wait}"));
    }
    notes.extend(wait_for_wave(view, cluster, &restrictions).await);
    notes.extend(restrictions.policy.check(&cluster.metadata, view.now()).0.map(|delay| delay.message));
    if restrictions.has_budget {
        notes.push("The workers are replaced within a FleetPolicy's budget".to_owned());
    }
    notes
}

async fn wait_for_wave(view: &View, cluster: &Cluster, restrictions: &Restrictions) -> Option<String> {
    let (admission, topology) = (restrictions.admission(cluster)?, cluster.spec.topology.as_ref()?);
    let revision = class_revision::of_class(view, &cluster.class_key()?).await.ok();
    // The name is not known until a Runtime Extension has been asked for the edited class's variables.
    let revision = revision.as_ref().map_or("the class's next revision", |it| it.metadata.name());
    let changes = waves::missing_changes(admission, revision, &topology.version).join(" and ");
    if changes.is_empty() {
        return None;
    }
    let Some(plan) = &restrictions.plan else {
        return Some(format!("It does not get {changes} while its RolloutPlan is missing"));
    };
    let wave = plan.spec.waves.get(waves::wave_of(&plan.spec, &cluster.metadata))?;
    let approval = if wave.needs_approval { ", after an approval" } else { "" };
    Some(format!("It gets {changes} in wave {} of RolloutPlan {}{approval}", wave.name, plan.metadata.name()))
}
