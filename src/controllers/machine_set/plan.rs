//! The order of a set's work.

use capstan_api::names::{finalizer, label};
use capstan_api::{Cluster, MachineDeployment, MachineSet, MetaExt, ObjectMeta, Owner, Resource};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};

use super::status::{self, Findings};
use super::{BATCH, Observed, deletion, members, remediation, scale};
use crate::shared::replica::{Pattern, adopt_template, propagation};
use crate::shared::restore;

pub(super) fn plan(observed: &Observed) -> Plan<MachineSet> {
    let set = &*observed.set;
    let (mut plan, mut findings, pattern) = (Plan::new(set), Findings::default(), members::pattern(set));
    if set.metadata.is_deleting() {
        findings.deleting = Some(deletion::plan(observed, &mut plan));
        propagate(observed, &pattern, &mut plan);
    } else {
        match take_up(observed, &mut plan) {
            Ok(cluster) => findings = keep(observed, cluster, &pattern, &mut plan),
            Err(wait) => {
                plan.wait(wait.reason, &wait);
                findings.halt = Some(wait.message);
            }
        }
    }
    status::report(observed, &findings, &mut plan);
    restore::report(set, members::awaited(observed).as_ref(), observed.now, &mut plan);
    plan.debounce_for(observed.members.len());
    plan
}

pub fn add_finalizers(set: &mut ObjectMeta) {
    set.add_finalizer(finalizer::MACHINE_SET);
    if set.label(label::TOPOLOGY_OWNED).is_some() {
        set.add_finalizer(finalizer::TOPOLOGY_SET);
    }
}

/// An error means that no Machine may be touched.
fn take_up<'a>(observed: &'a Observed, plan: &mut Plan<MachineSet>) -> Result<&'a Cluster, Wait> {
    let (spec, metadata) = (&observed.set.spec, &mut plan.object.metadata);
    add_finalizers(metadata);
    metadata.set_label(label::CLUSTER_NAME, &spec.cluster_name);
    let Some(cluster) = &observed.cluster else {
        return Err(Wait::new(WaitingFor::Cluster, format!("Cluster {} does not exist", spec.cluster_name)));
    };
    if metadata.owner_of_kind(&MachineDeployment::KIND).is_none()
        && metadata.label(label::DEPLOYMENT_NAME).is_none()
    {
        Owner::of(&**cluster).add_to(metadata);
    }
    if let Some((field, problem)) = spec.problem() {
        return Err(Wait::new(WaitingFor::ValidSpec, format!("{field} {problem}")));
    }
    observed.dispute.as_ref().map_or(Ok(cluster), |cause| Err(Wait::new(WaitingFor::Machines, cause)))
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
    if let Some(wait) = members::awaited(observed) {
        plan.wait(wait.reason, &wait);
        return Findings { halt: Some(wait.message), ..findings };
    }
    let blueprint = scale::blueprint(observed, cluster, pattern);
    findings.deferral = match scale::down(observed, pattern, plan) {
        Ok(surplus) => remediation::plan(observed, blueprint.as_ref().err(), &surplus, plan),
        Err(wait) => Some(wait.message),
    };
    findings.blocker = blueprint.and_then(|blueprint| scale::up(observed, &blueprint, plan)).err();
    if let Some(wait) = findings.blocker.as_ref().filter(|_| scale::growth(observed).is_some()) {
        plan.wait(wait.reason, wait);
    }
    propagate(observed, pattern, plan);
    if !cluster.metadata.is_deleting() {
        for source in [&observed.infrastructure].into_iter().chain(&observed.bootstrap) {
            plan.write_independently(adopt_template(&source.template, cluster));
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
        plan.write_independently(chain);
    }
}
