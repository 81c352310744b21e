//! Plans one reconcile of a MachineDeployment, and decides whether its sets may be resized now.

use std::collections::BTreeSet;

use capstan_api::conditions::ConditionState;
use capstan_api::contract::ExternalLookup;
use capstan_api::names::{condition, finalizer, label};
use capstan_api::{Cluster, MachineDeployment, MachineSet, MetaExt, Owner};
use capstan_extensions::QueryError;
use capstan_runtime::{Plan, Verb, Wait, WaitingFor, Write};

use super::rollout::Pause;
use super::{Observed, deletion, expiry, moves, ownership, rollout, status};
use crate::shared::disruption::{self, Cause, Changes, Permit};
use crate::shared::in_place::Method;
use crate::shared::{progress, replica, restore};

pub(super) fn plan(observed: &Observed) -> Plan<MachineDeployment> {
    let deployment = &*observed.deployment;
    let mut plan = Plan::new(deployment);
    plan.debounce_for(observed.sets.iter().map(|owned| owned.machines.len()).sum());
    if let Some(after) = deployment.spec.rollout.after.as_ref().filter(|after| after.0 > observed.now) {
        plan.requeue_at(after.0);
    }
    let has_voluntary_work =
        observed.old_sets().next().is_some() || expiry::granted_machine(observed).is_some();
    if let Some(time) = observed.restrictions.changes_at.filter(|_| has_voluntary_work) {
        plan.requeue_at(time);
    }
    let (mut deleting, mut blocked) = (None, None);
    if deployment.metadata.is_deleting() {
        deleting = Some(deletion::plan(observed, &mut plan));
    } else {
        blocked = match prepare(observed, &mut plan) {
            Ok(cluster) => reconcile_sets(observed, cluster, &mut plan),
            Err(blocker) => Some(blocker.report(&mut plan)),
        };
    }
    propagate_deletion_timeouts(observed, &mut plan);
    adopt_templates(observed, &mut plan);
    status::report(observed, deleting, blocked, &mut plan);
    restore::report(deployment, observed.wait_for_restore().as_ref(), observed.now, &mut plan);
    plan.may_postpone_status =
        progress::is_step_of_rollout(&deployment.status.conditions, &plan.object.status.conditions);
    plan
}

/// Something that keeps the deployment from following its spec.
struct Blocker {
    waiting_for: WaitingFor,
    /// The reason of the ReconcileBlocked condition.
    reason: &'static str,
    message: String,
}

impl Blocker {
    fn new(waiting_for: WaitingFor, reason: &'static str, message: String) -> Self {
        Self { waiting_for, reason, message }
    }

    /// Records the wait in the plan, and returns the ReconcileBlocked condition.
    fn report(self, plan: &mut Plan<MachineDeployment>) -> ConditionState {
        plan.wait(self.waiting_for, &self.message);
        ConditionState::yes(self.reason).with_message(self.message)
    }
}

/// Gives the deployment its finalizers, cluster label and owner, and returns its Cluster. An error means that no set
/// may be adopted, created or resized.
fn prepare<'a>(observed: &'a Observed, plan: &mut Plan<MachineDeployment>) -> Result<&'a Cluster, Blocker> {
    let (spec, metadata) = (&observed.deployment.spec, &mut plan.object.metadata);
    let cluster_name = &spec.set.cluster_name;
    metadata.add_finalizer(finalizer::MACHINE_DEPLOYMENT);
    if metadata.label(label::TOPOLOGY_OWNED).is_some() {
        metadata.add_finalizer(finalizer::TOPOLOGY_DEPLOYMENT);
    }
    metadata.set_label(label::CLUSTER_NAME, cluster_name);
    let Some(cluster) = &observed.cluster else {
        let message = format!("Cluster {cluster_name} does not exist");
        return Err(Blocker::new(WaitingFor::Cluster, "ClusterDoesNotExist", message));
    };
    if cluster.metadata.is_deleting() {
        let message = format!("Cluster {cluster_name} is being deleted");
        return Err(Blocker::new(WaitingFor::Cluster, "ClusterDeleting", message));
    }
    Owner::of(&**cluster).add_to(metadata);
    if let Some((field, problem)) = spec.problem() {
        return Err(Blocker::new(WaitingFor::ValidSpec, "InvalidSpec", format!("{field} {problem}")));
    }
    if let Some(message) = ownership::ambiguity(observed.own_sets(), &observed.other_deployments) {
        return Err(Blocker::new(WaitingFor::ValidSpec, "OwnershipAmbiguous", message));
    }
    Ok(cluster)
}

/// Adopts, creates and resizes the sets. Returns the ReconcileBlocked condition, if the deployment should have one.
fn reconcile_sets(
    observed: &Observed,
    cluster: &Cluster,
    plan: &mut Plan<MachineDeployment>,
) -> Option<ConditionState> {
    let template_problem = template_problem(observed);
    for adoption in ownership::adoptions(&observed.deployment, observed.own_sets()) {
        plan.add_write_chain([adoption]);
    }
    // An unusable template pauses the rollout, so that no old Machine is deleted for a new one that cannot be created.
    let unsettled_method = observed.methods.values().find(|method| method.wait().is_some());
    let is_blocked = observed.deployment.spec.paused == Some(true)
        || observed.methods.values().any(|method| matches!(method, Method::Forbidden(_)))
        || template_problem.is_some()
        || disruption::check_take_over_hold(Some(cluster)).is_err();
    let pause = if is_blocked { Some(Pause::Blocked) } else { unsettled_method.map(|_| Pause::Undecided) };
    if let Some(wait) = observed.wait_for_restore() {
        plan.wait(wait.reason, wait);
    } else if let Some(set) = observed.own_sets().find(|set| !has_observed_its_spec(set)) {
        let name = set.metadata.name();
        plan.wait(WaitingFor::FreshCache, format!("MachineSet {name} has not acted on its spec yet"));
    } else if !moves::finish(observed, plan) {
        match request_permit(observed, cluster) {
            Ok(permit) => rollout::plan(observed, pause, permit.as_ref(), plan),
            Err(wait) => {
                plan.wait(wait.reason, &wait);
                return has_failed_take_over_check(cluster)
                    .then(|| ConditionState::yes(condition::TAKE_OVER_HELD).with_message(wait.message));
            }
        }
    }
    if let Some(message) = template_problem {
        return Some(Blocker::new(WaitingFor::Infrastructure, "TemplateUnusable", message).report(plan));
    }
    let (method, stored) = (unsettled_method?, &observed.deployment.status.conditions);
    let Wait { reason, message, .. } = method.wait()?.clone();
    match method {
        Method::Forbidden(_) => Some(Blocker::new(reason, "ReplacementForbidden", message).report(plan)),
        // A first reply usually comes at once, and after a restart the stored condition is still the latest news.
        Method::Undecided(QueryError::Pending(_)) => {
            plan.wait(reason, message);
            stored.get(condition::BLOCKED).map(|_| stored.state(condition::BLOCKED))
        }
        _ => Some(Blocker::new(reason, "ExtensionFailed", message).report(plan)),
    }
}

/// Returns `None` if resizing the sets removes no Machine, and so needs no permit.
///
/// The deployment asks the disruption gate before it resizes any set. If it lowered a set first and the gate then
/// refused that set, the set would keep its surplus Machines, and so could not be raised again.
fn request_permit(observed: &Observed, cluster: &Cluster) -> Result<Option<Permit>, Wait> {
    if let Some(cause) = cause_of_disruption(observed) {
        return disruption::request(Some(cluster), cause).map(Some);
    }
    // During the take-over hold a deployment may still scale up, but only after the take-over check has run.
    if !has_failed_take_over_check(cluster) {
        disruption::check_take_over_hold(Some(cluster))?;
    }
    Ok(None)
}

fn has_failed_take_over_check(cluster: &Cluster) -> bool {
    cluster.status.conditions.is_true(condition::TAKE_OVER_HELD)
}

/// Why resizing the sets may remove Machines, or `None` if it cannot.
fn cause_of_disruption(observed: &Observed) -> Option<Cause> {
    let current = observed.current_index();
    let old_sets =
        observed.own_sets().enumerate().filter(|(index, _)| Some(*index) != current).map(|(_, set)| set);
    let outdated: Vec<&MachineSet> = old_sets.filter(|set| set.spec.desired_replicas() > 0).collect();
    if current.is_none() || !outdated.is_empty() {
        let updates = outdated.iter().map(|set| observed.deployment.update_for(set, observed.now));
        let fields: BTreeSet<&'static str> =
            updates.flat_map(|update| update.replaced_fields().to_vec()).collect();
        let is_in_place =
            !outdated.is_empty() && outdated.iter().all(|set| observed.is_updated_in_place(set));
        let cause = if is_in_place { Cause::InPlaceUpdate } else { Cause::Rollout };
        return Some(cause(Changes::of_fields(fields)));
    }
    if expiry::granted_machine(observed).is_some() {
        return Some(Cause::Expiry);
    }
    let replicas: usize = observed.own_sets().map(|set| set.spec.desired_replicas()).sum();
    (replicas > observed.deployment.spec.set.desired_replicas()).then_some(Cause::ScaleDown)
}

/// Until a set has reported its latest generation, its controller may still be creating or deleting Machines for an
/// earlier number of replicas. A paused set reports the generation only in its Paused condition.
fn has_observed_its_spec(set: &MachineSet) -> bool {
    let conditions = &set.status.conditions;
    let paused = conditions.get(condition::PAUSED).filter(|_| conditions.is_true(condition::PAUSED));
    let generation = set.status.observed_generation.max(paused.and_then(|paused| paused.observed_generation));
    generation == set.metadata.generation || set.metadata.is_deleting()
}

/// Says why the infrastructure template or the bootstrap template cannot be used, if one cannot.
fn template_problem(observed: &Observed) -> Option<String> {
    observed.templates().find_map(|template| match template {
        ExternalLookup::Found(found) if found.kind.name.ends_with("Template") => None,
        ExternalLookup::Found(found) => Some(format!("{} is not a template", found.title())),
        ExternalLookup::Absent(kind, key) => Some(format!("{} {} does not exist", kind.name, key.name)),
        ExternalLookup::Unusable(unusable) => Some(unusable.message.clone()),
    })
}

/// Makes the Cluster an owner of templates that no set uses. A MachineSet does this for its own templates, but a paused
/// or blocked deployment has no set for its new templates, and `clusterctl move` would leave them behind.
fn adopt_templates(observed: &Observed, plan: &mut Plan<MachineDeployment>) {
    let creates_set = plan.writes().any(|write| matches!(write.verb, Verb::Apply { uid: None, .. }));
    if creates_set || observed.current_index().is_some() || observed.deployment.metadata.is_deleting() {
        return;
    }
    if let Some(cluster) = observed.cluster.as_ref().filter(|cluster| !cluster.metadata.is_deleting()) {
        for template in observed.templates() {
            plan.add_write_chain(replica::adopt_template(template, cluster));
        }
    }
}

/// Sets that are being deleted still get the template's deletion timeouts, because shortening a timeout is how a user
/// ends a drain that is blocking the deletion.
fn propagate_deletion_timeouts(observed: &Observed, plan: &mut Plan<MachineDeployment>) {
    for set in observed.own_sets().filter(|set| set.metadata.is_deleting()) {
        let mut desired = set.clone();
        desired.spec.template.spec.deletion.clone_from(&observed.deployment.spec.set.template.spec.deletion);
        plan.add_write_chain(Write::edit(set, &desired));
    }
}
