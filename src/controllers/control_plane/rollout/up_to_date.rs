//! Whether each Machine is what the spec would make today.

use capstan_api::bootstrap::KubeadmConfigSpec;
use capstan_api::conditions::{ConditionState, ConditionStatus, ObservedAt, Reasons};
use capstan_api::contract::{ExternalLookup, Template, Whole};
use capstan_api::names::{annotation, condition};
use capstan_api::{ControlPlane, Machine, MetaExt, ObjectRef, SignedDuration, Timestamp, Update};
use capstan_runtime::Plan;

use crate::control_plane::bootstrap::{self, kubeadm_config};
use crate::control_plane::kind::Face;
use crate::control_plane::observed::{Observed, machines};
use crate::shared::replica::Member;

/// Each member's Machine, with its UpToDate condition as it should be.
pub(crate) fn judge(observed: &Observed, plan: &mut Plan<ControlPlane>) -> Vec<Machine> {
    let standard = Standard::new(&observed.control_plane, &observed.face);
    let judged = observed.members.iter().map(|member| {
        let mut machine = Machine::clone(&member.machine);
        let (aspects, next) = aspects(&standard, member, observed.now);
        next.into_iter().for_each(|deadline| plan.requeue_at(deadline));
        let observed_at = ObservedAt::new(&machine.metadata, observed.now);
        machine.status.conditions.set(
            condition::UP_TO_DATE,
            ConditionState::all(Reasons::UP_TO_DATE, aspects),
            observed_at,
        );
        machine
    });
    judged.collect()
}

/// What each Machine is compared with.
pub(crate) struct Standard<'a> {
    control_plane: &'a ControlPlane,
    digest: String,
    /// A KubeadmControlPlane's.
    kubeadm: Option<KubeadmConfigSpec>,
    /// Leaves out the allowances that Cluster API does not make.
    pub is_strict: bool,
}

impl<'a> Standard<'a> {
    pub(crate) fn new(control_plane: &'a ControlPlane, face: &Face) -> Self {
        let inline = &control_plane.spec.bootstrap;
        let kubeadm = face.is_upstreams().then(|| bootstrap::kubeadm_spec(inline).ok()?).flatten();
        Self { control_plane, digest: bootstrap::spec_digest(inline), kubeadm, is_strict: false }
    }
}

/// Whether the Machine has to be replaced. What can change in place is left to `replica::propagation`.
pub(crate) fn update_for(standard: &Standard, member: &Member, now: Timestamp) -> Update {
    let (aspects, _) = aspects(standard, member, now);
    let differing = aspects.into_iter().filter(|(_, state)| state.status == ConditionStatus::False);
    Update::of(differing.map(|(field, _)| field).collect(), Vec::new())
}

/// Whether the Machine matches each field, and when that next changes by itself.
fn aspects(
    standard: &Standard,
    member: &Member,
    now: Timestamp,
) -> (Vec<(&'static str, ConditionState)>, Option<Timestamp>) {
    let Standard { control_plane, digest, kubeadm, is_strict } = standard;
    let mut aspects = vec![
        ("spec.version", version(control_plane, &member.machine)),
        ("spec.machineTemplate.spec.infrastructureRef", infrastructure(control_plane, member)),
        match kubeadm {
            Some(spec) => ("spec.kubeadmConfigSpec", kubeadm_config(spec, member, digest, *is_strict)),
            None => ("spec.bootstrap", bootstrap(control_plane, member, digest)),
        },
    ];
    let (passed, ahead): (Vec<_>, Vec<_>) =
        deadlines(control_plane, &member.machine).into_iter().partition(|(_, deadline, _)| *deadline <= now);
    aspects.extend(passed.into_iter().map(|(field, _, message)| (field, differs(true, message))));
    (aspects, ahead.into_iter().map(|(_, deadline, _)| deadline).min())
}

fn differs(is_different: bool, message: impl Into<String>) -> ConditionState {
    if is_different { ConditionState::no("").with_message(message) } else { ConditionState::yes("") }
}

fn version(control_plane: &ControlPlane, machine: &Machine) -> ConditionState {
    let (wanted, own) = (&control_plane.spec.version, machine.spec.version.as_deref().unwrap_or("none"));
    differs(own != wanted, format!("The Machine has {own}, not {wanted}"))
}

fn infrastructure(control_plane: &ControlPlane, member: &Member) -> ConditionState {
    let template = &control_plane.spec.machine_template.spec.infrastructure_ref;
    let own = &member.machine.spec.infrastructure_ref;
    if own.api_group != template.api_group || own.kind != Template::instance_kind(&template.kind) {
        return differs(true, format!("The Machine has a {}.{}", own.kind, own.api_group));
    }
    made_from(
        member.infrastructure.as_ref(),
        annotation::CLONED_FROM_NAME,
        &template.name,
        "another template",
    )
}

fn bootstrap(control_plane: &ControlPlane, member: &Member, digest: &str) -> ConditionState {
    let is_right_kind = |own: &ObjectRef| *own == control_plane.spec.bootstrap.reference(&own.name);
    if !member.machine.spec.bootstrap.config_ref.as_ref().is_some_and(is_right_kind) {
        return differs(true, "The Machine has another kind of bootstrap object");
    }
    made_from(member.bootstrap.as_ref(), annotation::BOOTSTRAP_DIGEST, digest, "another spec")
}

/// A config that Capstan made from this very spec matches, whatever a mutating webhook has done to it. Otherwise each
/// replacement would be outdated in its turn.
fn kubeadm_config(
    spec: &KubeadmConfigSpec,
    member: &Member,
    digest: &str,
    is_strict: bool,
) -> ConditionState {
    let origin = match &member.bootstrap {
        Some(ExternalLookup::Unusable(unusable)) => {
            return ConditionState::unknown(unusable.reason).with_message(&unusable.message);
        }
        Some(ExternalLookup::Found(config)) => config.metadata.annotation(annotation::BOOTSTRAP_DIGEST),
        _ => None,
    };
    let version = machines::version(&member.machine);
    let is_lacking = |own: KubeadmConfigSpec| {
        !kubeadm_config::satisfies(&own, spec, version.as_ref())
            || (is_strict && kubeadm_config::lacks_gate(&own, version.as_ref()))
            || (is_strict && kubeadm_config::fails_as_founder(&own, spec, version.as_ref()))
    };
    let is_other =
        (is_strict || origin != Some(digest)) && machines::kubeadm_spec(member).is_some_and(is_lacking);
    differs(is_other, "The Machine was made from another spec")
}

/// A part that has no record of its origin counts as matching: no Machine is condemned without evidence.
fn made_from(part: Option<&ExternalLookup<Whole>>, key: &str, wanted: &str, other: &str) -> ConditionState {
    if let Some(ExternalLookup::Unusable(unusable)) = part {
        return ConditionState::unknown(unusable.reason).with_message(&unusable.message);
    }
    let origin = part.and_then(ExternalLookup::found).and_then(|found| found.metadata.annotation(key));
    differs(origin.is_some_and(|origin| origin != wanted), format!("The Machine was made from {other}"))
}

/// The moments from which the Machine is outdated by age alone.
fn deadlines(
    control_plane: &ControlPlane,
    machine: &Machine,
) -> Vec<(&'static str, Timestamp, &'static str)> {
    let rollout = &control_plane.spec.rollout;
    let born = machine.metadata.creation_timestamp.as_ref();
    let after = rollout.after.as_ref().filter(|after| born.is_some_and(|born| born.0 < after.0));
    let expiry =
        rollout.before.certificates_expiry_days.zip(machine.status.certificates_expiry_date.as_ref());
    let before = expiry.map(|(days, expiry)| {
        expiry.0.checked_sub(SignedDuration::from_hours(24 * i64::from(days))).unwrap_or(Timestamp::MIN)
    });
    let after = after.map(|after| ("spec.rollout.after", after.0, "The Machine is older"));
    let before = before.map(|due| ("spec.rollout.before", due, "The Machine's certificates expire soon"));
    after.into_iter().chain(before).collect()
}
