//! The order of a set's work.

use super::status::Findings;
use super::{BATCH, Observed, deletion, members, remediation, scale, status};
use crate::api::names::{finalizer, label};
use crate::api::{Cluster, MachineDeployment, MachineSet, MetaExt, ObjectMeta, Resource};
use crate::controllers::replica::{Pattern, adopt_template, propagation};
use crate::controllers::{disruption, restore};
use crate::runtime::{Hold, Owner, Plan, WaitingFor, Write};

pub(super) fn plan(observed: &Observed) -> Plan<MachineSet> {
    let set = &*observed.set;
    let (mut plan, mut findings, pattern) = (Plan::new(set), Findings::default(), members::pattern(set));
    if set.metadata.is_deleting() {
        findings.deleting = Some(deletion::plan(observed, &mut plan));
        propagate(observed, &pattern, &mut plan);
    } else {
        match take_up(observed, &mut plan) {
            Ok(cluster) => findings = keep(observed, cluster, &pattern, &mut plan),
            Err(hold) => {
                plan.wait(hold.reason, &hold);
                findings.halt = Some(hold.message);
            }
        }
    }
    status::report(observed, &findings, &mut plan);
    restore::report(set, members::awaited(observed).as_ref(), observed.now, &mut plan);
    plan.sums_up(observed.members.len());
    plan
}

pub fn add_finalizers(set: &mut ObjectMeta) {
    set.add_finalizer(finalizer::MACHINE_SET);
    if set.label(label::TOPOLOGY_OWNED).is_some() {
        set.add_finalizer(finalizer::TOPOLOGY_SET);
    }
}

/// An error means that no Machine may be touched.
fn take_up<'a>(observed: &'a Observed, plan: &mut Plan<MachineSet>) -> Result<&'a Cluster, Hold> {
    let (spec, metadata) = (&observed.set.spec, &mut plan.object.metadata);
    add_finalizers(metadata);
    metadata.set_label(label::CLUSTER_NAME, &spec.cluster_name);
    let Some(cluster) = &observed.cluster else {
        return Err(Hold::new(WaitingFor::Cluster, format!("Cluster {} does not exist", spec.cluster_name)));
    };
    if metadata.owner_of_kind(&MachineDeployment::KIND).is_none()
        && metadata.label(label::DEPLOYMENT_NAME).is_none()
    {
        Owner::of(&**cluster).add_to(metadata);
    }
    if let Some((field, problem)) = spec.problem() {
        return Err(Hold::new(WaitingFor::ValidSpec, format!("{field} {problem}")));
    }
    observed.dispute.as_ref().map_or(Ok(cluster), |cause| Err(Hold::new(WaitingFor::Machines, cause)))
}

/// A write that is refused holds up only its own step: a full quota must not stop a scale-down, or the reverse.
fn keep(observed: &Observed, cluster: &Cluster, pattern: &Pattern, plan: &mut Plan<MachineSet>) -> Findings {
    let mut findings = Findings::default();
    write_batch(observed, members::adoptions(observed), plan);
    // A Machine that is labelled for another set does not count until the API server has said that that set is gone.
    if observed.machines().any(|machine| members::names_another(&observed.set, machine)) {
        plan.wait(WaitingFor::Machines, "Adopting Machines");
        return findings;
    }
    if let Some(hold) = members::awaited(observed) {
        plan.wait(hold.reason, &hold);
        return Findings { halt: Some(hold.message), ..findings };
    }
    let blueprint = scale::blueprint(observed, cluster, pattern);
    findings.deferral = match disruption::check_hold(Some(cluster)) {
        Ok(()) => {
            let surplus = scale::down(observed, pattern, plan);
            remediation::plan(observed, blueprint.as_ref().err(), &surplus, plan)
        }
        Err(hold) => Some(hold.message),
    };
    findings.blocker = blueprint.and_then(|blueprint| scale::up(observed, &blueprint, plan)).err();
    if let Some(hold) = findings.blocker.as_ref().filter(|_| scale::growth(observed).is_some()) {
        plan.wait(hold.reason, hold);
    }
    propagate(observed, pattern, plan);
    if !cluster.metadata.is_deleting() {
        for source in [&observed.infrastructure].into_iter().chain(&observed.bootstrap) {
            plan.write_apart(adopt_template(&source.template, cluster));
        }
    }
    findings
}

fn propagate(observed: &Observed, pattern: &Pattern, plan: &mut Plan<MachineSet>) {
    let set = &*observed.set;
    // A set that is being deleted may be letting its Machines go, and must not claim them again.
    let members = observed.members.iter().filter(|member| {
        members::is_controlled(set, &member.machine)
            && (!set.metadata.is_deleting() || member.machine.metadata.is_deleting())
            && !scale::is_written(plan, &member.machine)
    });
    let edits = members.map(|member| propagation::plan(pattern, member)).filter(|writes| !writes.is_empty());
    write_batch(observed, edits.collect(), plan);
}

/// A contested edit is planned in every pass, so those do not count towards the batch: they would keep the other
/// Machines waiting for ever.
fn write_batch(observed: &Observed, chains: Vec<Vec<Write>>, plan: &mut Plan<MachineSet>) {
    let (contested, others): (Vec<Vec<Write>>, Vec<Vec<Write>>) = chains
        .into_iter()
        .partition(|chain| chain.iter().any(|write| observed.contested.contains(&write.key.name)));
    for chain in others.into_iter().take(BATCH).chain(contested) {
        plan.write_apart(chain);
    }
}
