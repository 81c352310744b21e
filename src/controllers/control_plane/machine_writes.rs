//! Writes to the Machines that exist: adoption, in-place updates and conditions.

use capstan_api::names::annotation;
use capstan_api::{Cluster, ControlPlane, Machine, MetaExt, Resource};
use capstan_runtime::{Plan, Write};

use super::observed::{Observed, machines};
use super::rollout::next_machine;
use crate::shared::replica::propagation;

pub(super) fn adoptions(observed: &Observed) -> impl Iterator<Item = Write> {
    observed.machines().filter_map(|machine| adoption(observed, machine))
}

fn adoption(observed: &Observed, machine: &Machine) -> Option<Write> {
    let mut wanted = machine.metadata.clone();
    machines::set_labels(&mut wanted, &observed.control_plane, &machine.spec.cluster_name);
    observed.face.owner.add_to(&mut wanted);
    Write::edit_metadata(&Machine::KIND, &machine.metadata, &wanted).filter(|_| !wanted.is_deleting())
}

/// For each Machine that needs it, the writes that bring it and its parts in line with the template.
pub(super) fn updates(observed: &Observed, cluster: &Cluster) -> Vec<Vec<Write>> {
    let chains = observed.members.iter().map(|member| {
        let record = member.machine.metadata.annotation(annotation::REMEDIATION_FOR);
        propagation::plan(&next_machine::pattern(observed, cluster.metadata.name(), record), member)
    });
    chains.filter(|chain| !chain.is_empty()).collect()
}

pub(super) fn report_on_machines(observed: &Observed, judged: &[Machine], plan: &mut Plan<ControlPlane>) {
    for (live, judged) in observed.machines().zip(judged) {
        write_if_untouched(Vec::from_iter(Write::edit_status(live, judged)), plan);
    }
}

/// A write to an object changes the version that would guard a second. The next pass makes that one.
pub(super) fn write_if_untouched(chain: Vec<Write>, plan: &mut Plan<ControlPlane>) {
    let is_touched = |write: &Write| plan.writes().any(|it| it.kind == write.kind && it.key == write.key);
    if !chain.iter().any(is_touched) {
        plan.write_independently(chain);
    }
}
