//! Decides whether each Machine is up to date, which means that the current spec would create the same Machine.

use capstan_api::bootstrap::KubeadmConfigSpec;
use capstan_api::conditions::{ConditionState, ConditionStatus, ObservedAt, Reasons};
use capstan_api::contract::{ExternalLookup, Template, WholeObject};
use capstan_api::names::{annotation, condition};
use capstan_api::{ControlPlane, Machine, MetaExt, ObjectRef, SignedDuration, Timestamp, Update, pki};
use capstan_runtime::Plan;

use crate::control_plane::bootstrap::{self, kubeadm_config};
use crate::control_plane::kind::ControlPlaneKind;
use crate::control_plane::observed::{Observed, machines};
use crate::shared::replica::ObservedMachine;

/// The field of a FleetPolicy for which an old Machine is outdated.
pub(crate) const MACHINE_AGE: &str = "machineAge";

/// Returns a copy of each of the control plane's Machines, with its UpToDate condition as it should be.
pub(crate) fn evaluate(observed: &Observed, plan: &mut Plan<ControlPlane>) -> Vec<Machine> {
    let desired = DesiredSpec::of(observed);
    let evaluated = observed.owned_machines.iter().map(|owned| {
        let mut machine = Machine::clone(&owned.machine);
        let Comparison { fields, next_deadline } = compare(&desired, owned, observed.now);
        if let Some(deadline) = next_deadline {
            plan.requeue_at(deadline);
        }
        let observed_at = ObservedAt::new(&machine.metadata, observed.now);
        machine.status.conditions.set(
            condition::UP_TO_DATE,
            ConditionState::all(Reasons::UP_TO_DATE, fields),
            observed_at,
        );
        machine
    });
    evaluated.collect()
}

/// What each Machine is compared with.
pub(crate) struct DesiredSpec<'a> {
    control_plane: &'a ControlPlane,
    /// The digest of `spec.bootstrap`.
    digest: String,
    /// Set only for a KubeadmControlPlane, whose KubeadmConfigs are compared field by field.
    kubeadm: Option<KubeadmConfigSpec>,
    /// The Machine that has been granted for its age. Only that one is outdated, so that they expire one at a time.
    expired: Option<&'a str>,
    /// Whether to compare as Cluster API does, without the differences that only Capstan tolerates.
    pub is_strict: bool,
}

impl<'a> DesiredSpec<'a> {
    pub(crate) fn new(control_plane: &'a ControlPlane, kind: &ControlPlaneKind) -> Self {
        let inline = &control_plane.spec.bootstrap;
        let kubeadm =
            kind.is_kubeadm_control_plane().then(|| bootstrap::kubeadm_spec(inline).ok()?).flatten();
        Self {
            control_plane,
            digest: bootstrap::spec_digest(inline),
            kubeadm,
            expired: None,
            is_strict: false,
        }
    }

    pub(crate) fn of(observed: &'a Observed) -> Self {
        let expired = observed.restrictions.grants(None).next().map(|grant| grant.machine.as_str());
        Self { expired, ..Self::new(&observed.control_plane, &observed.kind) }
    }
}

/// Whether the Machine has to be replaced. What can change in place is left to `replica::propagation`.
pub(crate) fn update_for(desired: &DesiredSpec, owned: &ObservedMachine, now: Timestamp) -> Update {
    let fields = compare(desired, owned, now).fields;
    let differing = fields.into_iter().filter(|(_, state)| state.status == ConditionStatus::False);
    Update::of(differing.map(|(field, _)| field).collect(), Vec::new())
}

struct Comparison {
    /// For each field of the spec, whether the Machine matches it.
    fields: Vec<(&'static str, ConditionState)>,
    /// When the Machine will next become outdated by age alone.
    next_deadline: Option<Timestamp>,
}

/// A time from which a Machine is outdated by age alone.
struct Deadline {
    time: Timestamp,
    /// The field of the spec that sets the time.
    field: &'static str,
    message: &'static str,
}

fn compare(desired: &DesiredSpec, owned: &ObservedMachine, now: Timestamp) -> Comparison {
    let DesiredSpec { control_plane, digest, kubeadm, expired, is_strict } = desired;
    let mut fields = vec![
        ("spec.version", compare_version(control_plane, &owned.machine)),
        ("spec.machineTemplate.spec.infrastructureRef", compare_infrastructure(control_plane, owned)),
        match kubeadm {
            Some(spec) => ("spec.kubeadmConfigSpec", compare_kubeadm_config(spec, owned, digest, *is_strict)),
            None => ("spec.bootstrap", compare_bootstrap(control_plane, owned, digest)),
        },
    ];
    let config = owned.bootstrap.as_ref().and_then(ExternalLookup::found);
    if let Some((mark, config)) = control_plane.metadata.annotation(annotation::CERTIFICATES).zip(config) {
        let message = "The Machine is from an earlier stage of a CertificateRotation";
        fields.push((
            pki::CERTIFICATES_FIELD,
            mismatch_if(pki::lacks_certificates(mark, &config.metadata), message),
        ));
    }
    if *expired == Some(owned.machine.metadata.name()) {
        fields.push((
            MACHINE_AGE,
            mismatch_if(true, "The Machine has passed the maximum age of a FleetPolicy"),
        ));
    }
    let (passed, ahead): (Vec<_>, Vec<_>) =
        deadlines(control_plane, &owned.machine).into_iter().partition(|deadline| deadline.time <= now);
    fields.extend(passed.into_iter().map(|deadline| (deadline.field, mismatch_if(true, deadline.message))));
    Comparison { fields, next_deadline: ahead.into_iter().map(|deadline| deadline.time).min() }
}

fn mismatch_if(is_different: bool, message: impl Into<String>) -> ConditionState {
    if is_different { ConditionState::no("").with_message(message) } else { ConditionState::yes("") }
}

fn compare_version(control_plane: &ControlPlane, machine: &Machine) -> ConditionState {
    let (desired, own) = (&control_plane.spec.version, machine.spec.version.as_deref().unwrap_or("none"));
    mismatch_if(own != desired, format!("The Machine has {own}, not {desired}"))
}

fn compare_infrastructure(control_plane: &ControlPlane, owned: &ObservedMachine) -> ConditionState {
    let template = &control_plane.spec.machine_template.spec.infrastructure_ref;
    let own = &owned.machine.spec.infrastructure_ref;
    if own.api_group != template.api_group || own.kind != Template::instance_kind(&template.kind) {
        return mismatch_if(true, format!("The Machine has a {}.{}", own.kind, own.api_group));
    }
    compare_origin(
        owned.infrastructure.as_ref(),
        annotation::CLONED_FROM_NAME,
        &template.name,
        "another template",
    )
}

fn compare_bootstrap(control_plane: &ControlPlane, owned: &ObservedMachine, digest: &str) -> ConditionState {
    let is_right_kind = |own: &ObjectRef| *own == control_plane.spec.bootstrap.reference(&own.name);
    if !owned.machine.spec.bootstrap.config_ref.as_ref().is_some_and(is_right_kind) {
        return mismatch_if(true, "The Machine has another kind of bootstrap object");
    }
    compare_origin(owned.bootstrap.as_ref(), annotation::BOOTSTRAP_DIGEST, digest, "another spec")
}

/// A config that Capstan created from this very spec matches, whatever a mutating webhook has done to it. Otherwise
/// each replacement would be outdated too, and the rollout would never end.
fn compare_kubeadm_config(
    spec: &KubeadmConfigSpec,
    owned: &ObservedMachine,
    digest: &str,
    is_strict: bool,
) -> ConditionState {
    let origin = match &owned.bootstrap {
        Some(ExternalLookup::Unusable(unusable)) => {
            return ConditionState::unknown(unusable.reason).with_message(&unusable.message);
        }
        Some(ExternalLookup::Found(config)) => config.metadata.annotation(annotation::BOOTSTRAP_DIGEST),
        _ => None,
    };
    let version = machines::version(&owned.machine);
    let differs = |own: KubeadmConfigSpec| {
        !kubeadm_config::satisfies(&own, spec, version.as_ref())
            || (is_strict && kubeadm_config::lacks_gate(&own, version.as_ref()))
            || (is_strict && kubeadm_config::fails_as_first_machine(&own, spec, version.as_ref()))
    };
    let is_different =
        (is_strict || origin != Some(digest)) && machines::kubeadm_spec(owned).is_some_and(differs);
    mismatch_if(is_different, "The Machine was made from another spec")
}

/// Compares the annotation `key`, in which an infrastructure or bootstrap object records what it was created from. An
/// object without the annotation matches, so that no Machine is replaced without evidence.
fn compare_origin(
    object: Option<&ExternalLookup<WholeObject>>,
    key: &str,
    desired: &str,
    other: &str,
) -> ConditionState {
    if let Some(ExternalLookup::Unusable(unusable)) = object {
        return ConditionState::unknown(unusable.reason).with_message(&unusable.message);
    }
    let origin = object.and_then(ExternalLookup::found).and_then(|found| found.metadata.annotation(key));
    mismatch_if(origin.is_some_and(|origin| origin != desired), format!("The Machine was made from {other}"))
}

fn deadlines(control_plane: &ControlPlane, machine: &Machine) -> Vec<Deadline> {
    let rollout = &control_plane.spec.rollout;
    let created = machine.metadata.creation_timestamp.as_ref();
    let after = rollout.after.as_ref().filter(|after| created.is_some_and(|created| created.0 < after.0));
    let expiry =
        rollout.before.certificates_expiry_days.zip(machine.status.certificates_expiry_date.as_ref());
    let before = expiry.map(|(days, expiry)| {
        expiry.0.checked_sub(SignedDuration::from_hours(24 * i64::from(days))).unwrap_or(Timestamp::MIN)
    });
    let after = after.map(|after| Deadline {
        time: after.0,
        field: "spec.rollout.after",
        message: "The Machine is older",
    });
    let before = before.map(|time| Deadline {
        time,
        field: "spec.rollout.before",
        message: "The Machine's certificates expire soon",
    });
    after.into_iter().chain(before).collect()
}
