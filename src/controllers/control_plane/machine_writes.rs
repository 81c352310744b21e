//! Writes to the Machines that exist: adoption, propagation and conditions.

use capstan_api::names::annotation;
use capstan_api::{Cluster, ControlPlane, Machine, MetaExt, Resource};
use capstan_runtime::{Plan, Write};

use super::observed::{Observed, machines};
use super::rollout::next_machine;
use crate::shared::replica::propagation;

/// Sets the labels and the owner reference of each Machine that lacks them.
pub(super) fn adoptions(observed: &Observed) -> impl Iterator<Item = Write> {
    observed.machines().filter_map(|machine| adoption(observed, machine))
}

fn adoption(observed: &Observed, machine: &Machine) -> Option<Write> {
    let mut desired = machine.metadata.clone();
    machines::set_labels(&mut desired, &observed.control_plane, &machine.spec.cluster_name);
    observed.kind.owner.add_to(&mut desired);
    Write::edit_metadata(&Machine::KIND, &machine.metadata, &desired).filter(|_| !desired.is_deleting())
}

/// One chain of writes for each Machine that differs from the template in what can be propagated. The chain covers
/// the Machine's infrastructure and bootstrap objects too.
pub(super) fn propagations(observed: &Observed, cluster: &Cluster) -> Vec<Vec<Write>> {
    let chains = observed.owned_machines.iter().map(|owned| {
        let record = owned.machine.metadata.annotation(annotation::REMEDIATION_FOR);
        propagation::plan(&next_machine::desired_machine(observed, cluster.metadata.name(), record), owned)
    });
    chains.filter(|chain| !chain.is_empty()).collect()
}

/// `evaluated` has the same Machines as `observed`, in the same order, with the conditions that they should have.
pub(super) fn write_statuses(observed: &Observed, evaluated: &[Machine], plan: &mut Plan<ControlPlane>) {
    for (live, evaluated) in observed.machines().zip(evaluated) {
        write_if_untouched(Vec::from_iter(Write::edit_status(live, evaluated)), plan);
    }
}

/// Skips the chain if the plan already writes to one of its objects. The first write changes the resource version that
/// the second would need, so the second is left to the next reconcile.
pub(super) fn write_if_untouched(chain: Vec<Write>, plan: &mut Plan<ControlPlane>) {
    let is_touched = |write: &Write| plan.writes().any(|it| it.kind == write.kind && it.key == write.key);
    if !chain.iter().any(is_touched) {
        plan.add_write_chain(chain);
    }
}
