//! Reads, adopts and deletes external objects, and mirrors their status. An external object is a provider's object that
//! a Cluster, a Machine or a MachinePool refers to, such as an AWSMachine.
//!
//! "Legacy" means the v1beta1 form of the status, which is kept in `status.deprecated.v1beta1`.

use std::cmp::Reverse;

use capstan_api::conditions::{ConditionState, ConditionStatus, Severity};
use capstan_api::contract::{ContractFields, ExternalLookup, ExternalObject, LookupError, ProviderKind};
use capstan_api::names::{condition, label};
use capstan_api::{
    Cluster, CustomResourceDefinition, LegacyStatus, Machine, MachinePool, MetaExt, ObjectMeta, ObjectRef,
    Owner, OwnerReference, Resource,
};
use capstan_runtime::{Plan, Precondition, View, Wait, Write};

use crate::shared::ClusterApiView;

/// The reason for which an object that belongs to someone else is unusable.
const OWNED_BY_ANOTHER: &str = "OwnedByAnother";

/// Looks up a provider's kind at the API version that a reference names.
pub async fn kind_at(
    view: &View,
    api_version: &str,
    kind: &str,
) -> Result<Result<ProviderKind, LookupError>, Wait> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let definitions =
        view.find::<CustomResourceDefinition>(CustomResourceDefinition::of_kind(group, kind)).await?;
    Ok(ProviderKind::resolve_at(group, version, kind, definitions.iter().map(AsRef::as_ref)))
}

/// Reads an external object that only `referrer` may use. If the object belongs to another Cluster, Machine or
/// MachinePool, it is reported as unusable, and so is neither used nor deleted. A mistyped reference must not destroy
/// someone else's machines.
pub async fn exclusive<K: Resource, R: ContractFields>(
    view: &View,
    referrer: &K,
    reference: Option<&ObjectRef>,
) -> Result<Option<ExternalLookup<R>>, Wait> {
    let Some(reference) = reference else { return Ok(None) };
    exclusive_one(view, referrer, reference).await.map(Some)
}

/// Like [`exclusive`], for a required reference.
pub async fn exclusive_one<K: Resource, R: ContractFields>(
    view: &View,
    referrer: &K,
    reference: &ObjectRef,
) -> Result<ExternalLookup<R>, Wait> {
    let lookup = view.external::<R>(&referrer.meta().key().namespace, reference).await?;
    let Some(object) = lookup.found() else { return Ok(lookup) };
    let owners = object.metadata.owners();
    if owners.iter().any(|owner| Owner::of(referrer).is_named_by(owner)) {
        return Ok(lookup);
    }
    for owner in owners {
        if is_used_by(view, referrer, owner, reference).await? {
            let message = format!("{} belongs to {} {}", object.title(), owner.kind, owner.name);
            return Ok(ExternalLookup::Unusable(LookupError { reason: OWNED_BY_ANOTHER, message }));
        }
    }
    Ok(lookup)
}

/// Whether `owner`, which is an owner of the external object, uses that object itself. The controller of `referrer`
/// does not count, because it may have created the object for `referrer`.
async fn is_used_by<K: Resource>(
    view: &View,
    referrer: &K,
    owner: &OwnerReference,
    reference: &ObjectRef,
) -> Result<bool, Wait> {
    if Cluster::KIND.is_kind_of(owner) && K::KIND != Cluster::KIND {
        // A Cluster may own any object just to have it garbage-collected. It uses only the objects that it refers to.
        let cluster = view.cluster(&referrer.meta().key().sibling(&owner.name)).await?;
        return Ok(cluster.is_some_and(|cluster| {
            [&cluster.spec.infrastructure_ref, &cluster.spec.control_plane_ref]
                .contains(&&Some(reference.clone()))
        }));
    }
    let is_parent = referrer
        .meta()
        .controller()
        .is_some_and(|parent| (&parent.kind, &parent.name) == (&owner.kind, &owner.name));
    Ok(!is_parent
        && [Cluster::KIND, Machine::KIND, MachinePool::KIND].iter().any(|kind| kind.is_kind_of(owner)))
}

/// Gives the object its cluster's label, and the owners that `set_owners` sets.
pub fn adopt<R>(
    object: &ExternalObject<R>,
    cluster: &str,
    set_owners: impl FnOnce(&mut ObjectMeta),
) -> Option<Write> {
    let mut desired = object.metadata.clone();
    desired.set_label(label::CLUSTER_NAME, cluster);
    set_owners(&mut desired);
    Write::edit_metadata(&object.kind, &object.metadata, &desired)
}

/// Makes `referrer` the controller of an external object, or a plain owner if the object has another controller.
pub fn own<K: Resource>(referrer: &K, object: &mut ObjectMeta) {
    let owner = Owner::of(referrer);
    let may_control = object.controller().is_none_or(|current| owner.is_named_by(current));
    if may_control { owner.controlling() } else { owner }.add_to(object);
}

/// The external object's own condition of this type. If its provider reports no such condition, the state follows
/// `was_provisioned`, which says whether the object has ever been provisioned.
pub fn mirror<R>(lookup: &ExternalLookup<R>, r#type: &str, was_provisioned: bool) -> ConditionState {
    match lookup {
        ExternalLookup::Found(object) => match object.condition(r#type) {
            Some(state) if state.is_true() || !state.message.is_empty() => state,
            Some(state) => state.with_message(describe_failure(object).unwrap_or_default()),
            None if was_provisioned => ConditionState::yes(r#type),
            None => ConditionState::no(format!("Not{type}")).with_message(
                describe_failure(object).unwrap_or_else(|| format!("Waiting for {}", object.title())),
            ),
        },
        ExternalLookup::Absent(kind, key) if was_provisioned => ConditionState::no("ObjectDeleted")
            .with_message(format!("{} {} has been deleted", kind.name, key.name)),
        ExternalLookup::Absent(kind, key) => ConditionState::no("ObjectDoesNotExist")
            .with_message(format!("{} {} does not exist", kind.name, key.name)),
        ExternalLookup::Unusable(LookupError { reason, message }) => {
            ConditionState::unknown(*reason).with_message(message)
        }
    }
}

/// Some providers explain a problem only in `failureReason` and `failureMessage`, and not in a condition.
fn describe_failure<R>(object: &ExternalObject<R>) -> Option<String> {
    let ConditionState { reason, message, .. } = object.failure.as_ref()?;
    Some(format!("{} has failed: {}", object.title(), if message.is_empty() { reason } else { message }))
}

/// Like [`mirror`], for the legacy conditions. The result follows the provider's legacy Ready condition.
pub fn legacy_mirror<R>(
    lookup: &ExternalLookup<R>,
    was_provisioned: bool,
    waiting_reason: &str,
) -> (ConditionState, Severity) {
    if let Some(reported) = lookup.found().and_then(|found| found.legacy_condition(condition::READY)) {
        return reported;
    }
    let current = mirror(lookup, condition::READY, was_provisioned);
    match lookup {
        ExternalLookup::Unusable(_) => (current, Severity::Info),
        ExternalLookup::Absent(..) if was_provisioned => {
            (ConditionState::no("Deleted").with_message(current.message), Severity::Warning)
        }
        ExternalLookup::Found(found) if found.metadata.is_deleting() => {
            (ConditionState::no(condition::DELETING), Severity::Info)
        }
        // A provider that has no legacy Ready condition may still report the v1beta2 one.
        _ if was_provisioned => (current, Severity::Warning),
        _ => (ConditionState::no(waiting_reason).with_message(current.message), Severity::Info),
    }
}

/// Returns the BootstrapConfigReady condition, and then its legacy counterpart with the severity.
pub fn bootstrap_ready<R>(
    config: Option<&ExternalLookup<R>>,
    has_data: bool,
) -> (ConditionState, (ConditionState, Severity)) {
    let state = match config {
        Some(config) => {
            let legacy = legacy_mirror(config, has_data, "WaitingForDataSecret");
            return (mirror(config, condition::READY, has_data), legacy);
        }
        None if has_data => ConditionState::yes("DataSecretProvided"),
        None => ConditionState::no("NotReady")
            .with_message("spec.bootstrap has neither configRef nor dataSecretName"),
    };
    (state.clone(), (state, Severity::Error))
}

/// The legacy Ready condition, which repeats the worst of the conditions that it summarizes. False is worse than
/// Unknown, then the severity decides, and then the order.
pub fn legacy_summary(
    conditions: impl IntoIterator<Item = (ConditionState, Severity)>,
) -> (ConditionState, Severity) {
    let not_true = conditions.into_iter().filter(|(state, _)| !state.is_true());
    let worst =
        not_true.min_by_key(|(state, severity)| (state.status != ConditionStatus::False, Reverse(*severity)));
    worst.unwrap_or((ConditionState::yes(condition::READY), Severity::Info))
}

/// What an external object has in `failureReason` and `failureMessage`.
#[derive(Default)]
struct Failure {
    reason: Option<String>,
    message: Option<String>,
}

enum FailureReport {
    Failed(Failure),
    /// The object reports no failure, or there is no reference to an object.
    NotFailed,
    /// The object is missing or unusable.
    Unknown,
}

impl FailureReport {
    fn of<R>(lookup: Option<&ExternalLookup<R>>) -> Self {
        let Some(lookup) = lookup else { return Self::NotFailed };
        let Some(object) = lookup.found() else { return Self::Unknown };
        let [reason, message] = [&object.failure_reason, &object.failure_message]
            .map(|text| text.as_ref().filter(|text| !text.is_empty()));
        if reason.is_none() && message.is_none() {
            return Self::NotFailed;
        }
        // `with_message` limits the length.
        let message = message
            .map(|text| ConditionState::no("").with_message(format!("{}: {text}", object.title())).message);
        Self::Failed(Failure { reason: reason.cloned(), message })
    }
}

/// Copies the failure that either object reports into the legacy status. If both report one, `second`'s is used.
///
/// Capstan does not act on a failure, but the cluster autoscaler deletes a Machine that has one. So the failure is
/// cleared once both objects are seen to report none.
pub fn copy_failure<A, B>(
    first: Option<&ExternalLookup<A>>,
    second: Option<&ExternalLookup<B>>,
    legacy: &mut LegacyStatus,
) {
    let failure = match (FailureReport::of(first), FailureReport::of(second)) {
        (_, FailureReport::Failed(failure)) | (FailureReport::Failed(failure), _) => failure,
        (FailureReport::NotFailed, FailureReport::NotFailed) => Failure::default(),
        (FailureReport::Unknown, _) | (_, FailureReport::Unknown) => return,
    };
    legacy.failure_reason = failure.reason;
    legacy.failure_message = failure.message;
}

/// Reports a missing infrastructure object as a failure, which is what v1beta1 clients expect. Call this only if the
/// infrastructure has been provisioned and its owner is not being deleted.
pub fn report_loss<R>(infrastructure: Option<&ExternalLookup<R>>, legacy: &mut LegacyStatus) {
    if let Some(lost @ ExternalLookup::Absent(..)) = infrastructure {
        legacy.failure_reason.get_or_insert_with(|| "InvalidConfiguration".to_owned());
        legacy.failure_message.get_or_insert_with(|| mirror(lost, condition::READY, true).message);
    }
}

/// Deletes the external object, unless it belongs to someone else. Until the object is gone, this returns a message
/// that says why the caller has to wait.
pub fn remove<K: Clone, R>(plan: &mut Plan<K>, lookup: Option<&ExternalLookup<R>>) -> Option<String> {
    match lookup? {
        ExternalLookup::Found(object) => {
            plan.write(Write::delete(&object.kind, &object.metadata));
            Some(format!("Waiting for {} to be deleted", object.title()))
        }
        ExternalLookup::Absent(..)
        | ExternalLookup::Unusable(LookupError { reason: OWNED_BY_ANOTHER, .. }) => None,
        ExternalLookup::Unusable(unusable) => Some(unusable.message.clone()),
    }
}

/// If the cache lacks the object, returns a precondition that has the API server confirm that it does not exist.
pub fn confirm_gone<R>(lookup: Option<&ExternalLookup<R>>) -> Option<Precondition> {
    match lookup? {
        ExternalLookup::Absent(kind, key) => Some(Precondition::absent(kind, key.clone())),
        _ => None,
    }
}
