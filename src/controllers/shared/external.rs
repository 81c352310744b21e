//! What a controller does with the provider's objects that its own object refers to.

use std::cmp::Reverse;

use capstan_api::conditions::{ConditionState, ConditionStatus, Severity};
use capstan_api::contract::{ExternalLookup, ExternalObject, ProviderKind, Role, Unusable};
use capstan_api::names::{condition, label};
use capstan_api::{
    Cluster, CustomResourceDefinition, LegacyStatus, Machine, MachinePool, MetaExt, ObjectMeta, ObjectRef,
    Owner, OwnerReference, Resource,
};
use capstan_runtime::{Plan, Precondition, View, Wait, Write};

use crate::shared::ClusterApiView;

const CLAIMED: &str = "OwnedByAnother";

/// A provider's kind at the version that a reference names.
pub async fn kind_at(
    view: &View,
    api_version: &str,
    kind: &str,
) -> Result<Result<ProviderKind, Unusable>, Wait> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let definitions =
        view.find::<CustomResourceDefinition>(CustomResourceDefinition::of_kind(group, kind)).await?;
    Ok(ProviderKind::resolve_at(group, version, kind, definitions.iter().map(AsRef::as_ref)))
}

/// Reads an object that has one user. If it belongs to another Cluster, Machine or MachinePool, it is neither used
/// nor deleted: a mistyped reference must not cost someone else their machines.
pub async fn exclusive<K: Resource, R: Role>(
    view: &View,
    user: &K,
    reference: Option<&ObjectRef>,
) -> Result<Option<ExternalLookup<R>>, Wait> {
    let Some(reference) = reference else { return Ok(None) };
    exclusive_one(view, user, reference).await.map(Some)
}

/// [`exclusive`] for a reference that is required.
pub async fn exclusive_one<K: Resource, R: Role>(
    view: &View,
    user: &K,
    reference: &ObjectRef,
) -> Result<ExternalLookup<R>, Wait> {
    let referent = view.external::<R>(&user.meta().key().namespace, reference).await?;
    let Some(provided) = referent.found() else { return Ok(referent) };
    let owners = provided.metadata.owners();
    if owners.iter().any(|owner| Owner::of(user).is_named_by(owner)) {
        return Ok(referent);
    }
    for owner in owners {
        if has_claim(view, user, owner, reference).await? {
            let message = format!("{} belongs to {} {}", provided.title(), owner.kind, owner.name);
            return Ok(ExternalLookup::Unusable(Unusable { reason: CLAIMED, message }));
        }
    }
    Ok(referent)
}

async fn has_claim<K: Resource>(
    view: &View,
    user: &K,
    owner: &OwnerReference,
    reference: &ObjectRef,
) -> Result<bool, Wait> {
    if Cluster::KIND.is_kind_of(owner) && K::KIND != Cluster::KIND {
        // A Cluster may own anything, so that it is cleaned up. It uses only what it refers to.
        let cluster = view.cluster(&user.meta().key().sibling(&owner.name)).await?;
        return Ok(cluster.is_some_and(|cluster| {
            [&cluster.spec.infrastructure_ref, &cluster.spec.control_plane_ref]
                .contains(&&Some(reference.clone()))
        }));
    }
    let is_parent = user
        .meta()
        .controller()
        .is_some_and(|parent| (&parent.kind, &parent.name) == (&owner.kind, &owner.name));
    Ok(!is_parent
        && [Cluster::KIND, Machine::KIND, MachinePool::KIND].iter().any(|kind| kind.is_kind_of(owner)))
}

/// Gives the object its cluster's label, and whatever owners `own` sets.
pub fn adopt<R>(
    provided: &ExternalObject<R>,
    cluster: &str,
    own: impl FnOnce(&mut ObjectMeta),
) -> Option<Write> {
    let mut wanted = provided.metadata.clone();
    wanted.set_label(label::CLUSTER_NAME, cluster);
    own(&mut wanted);
    Write::edit_metadata(&provided.kind, &provided.metadata, &wanted)
}

/// Makes `user` the controller of a part, or a plain owner if another has control.
pub fn own<K: Resource>(user: &K, part: &mut ObjectMeta) {
    let owner = Owner::of(user);
    let may_control = part.controller().is_none_or(|current| owner.is_named_by(current));
    if may_control { owner.controlling() } else { owner }.add_to(part);
}

/// The provider's own condition of this type. For a provider that reports none, `came_up` stands in: whether the
/// object has ever been provisioned.
pub fn mirror<R>(referent: &ExternalLookup<R>, r#type: &str, came_up: bool) -> ConditionState {
    match referent {
        ExternalLookup::Found(provided) => match provided.condition(r#type) {
            Some(verdict) if verdict.is_true() || !verdict.message.is_empty() => verdict,
            Some(verdict) => verdict.with_message(failure_of(provided).unwrap_or_default()),
            None if came_up => ConditionState::yes(r#type),
            None => ConditionState::no(format!("Not{type}")).with_message(
                failure_of(provided).unwrap_or_else(|| format!("Waiting for {}", provided.title())),
            ),
        },
        ExternalLookup::Absent(kind, key) if came_up => ConditionState::no("ObjectDeleted")
            .with_message(format!("{} {} has been deleted", kind.name, key.name)),
        ExternalLookup::Absent(kind, key) => ConditionState::no("ObjectDoesNotExist")
            .with_message(format!("{} {} does not exist", kind.name, key.name)),
        ExternalLookup::Unusable(Unusable { reason, message }) => {
            ConditionState::unknown(*reason).with_message(message)
        }
    }
}

/// Some providers give their cause only as a failure.
fn failure_of<R>(provided: &ExternalObject<R>) -> Option<String> {
    let ConditionState { reason, message, .. } = provided.failure.as_ref()?;
    Some(format!("{} has failed: {}", provided.title(), if message.is_empty() { reason } else { message }))
}

/// [`mirror`] for the old condition list, which follows the provider's old Ready condition.
pub fn legacy_mirror<R>(
    referent: &ExternalLookup<R>,
    came_up: bool,
    waiting_reason: &str,
) -> (ConditionState, Severity) {
    if let Some(reported) = referent.found().and_then(|found| found.legacy_condition(condition::READY)) {
        return reported;
    }
    let current = mirror(referent, condition::READY, came_up);
    match referent {
        ExternalLookup::Unusable(_) => (current, Severity::Info),
        ExternalLookup::Absent(..) if came_up => {
            (ConditionState::no("Deleted").with_message(current.message), Severity::Warning)
        }
        ExternalLookup::Found(found) if found.metadata.is_deleting() => {
            (ConditionState::no(condition::DELETING), Severity::Info)
        }
        // A provider that keeps no old Ready condition may still report the new one.
        _ if came_up => (current, Severity::Warning),
        _ => (ConditionState::no(waiting_reason).with_message(current.message), Severity::Info),
    }
}

/// BootstrapConfigReady, and its counterpart in the old list.
pub fn bootstrap_ready<R>(
    config: Option<&ExternalLookup<R>>,
    has_data: bool,
) -> (ConditionState, (ConditionState, Severity)) {
    let verdict = match config {
        Some(config) => {
            let legacy = legacy_mirror(config, has_data, "WaitingForDataSecret");
            return (mirror(config, condition::READY, has_data), legacy);
        }
        None if has_data => ConditionState::yes("DataSecretProvided"),
        None => ConditionState::no("NotReady")
            .with_message("spec.bootstrap has neither configRef nor dataSecretName"),
    };
    (verdict.clone(), (verdict, Severity::Error))
}

/// The old Ready condition repeats the first of its worst parts.
pub fn legacy_summary(
    parts: impl IntoIterator<Item = (ConditionState, Severity)>,
) -> (ConditionState, Severity) {
    let troubled = parts.into_iter().filter(|(part, _)| !part.is_true());
    let worst =
        troubled.min_by_key(|(part, severity)| (part.status != ConditionStatus::False, Reverse(*severity)));
    worst.unwrap_or((ConditionState::yes(condition::READY), Severity::Info))
}

/// Passes on the failure that either object reports. Capstan does not act on it, but the cluster autoscaler deletes a
/// Machine that has one. So it is taken back once both objects are seen to report none.
pub fn copy_failure<A, B>(
    first: Option<&ExternalLookup<A>>,
    second: Option<&ExternalLookup<B>>,
    legacy: &mut LegacyStatus,
) {
    /// `None` if it cannot be told.
    fn failure<R>(referent: Option<&ExternalLookup<R>>) -> Option<(Option<String>, Option<String>)> {
        let Some(referent) = referent else { return Some((None, None)) };
        let provided = referent.found()?;
        let [reason, message] = [&provided.failure_reason, &provided.failure_message]
            .map(|text| text.as_ref().filter(|text| !text.is_empty()));
        let message = message
            .map(|text| ConditionState::no("").with_message(format!("{}: {text}", provided.title())).message);
        Some((reason.cloned(), message))
    }
    let reports = [failure(second), failure(first)];
    let are_both_seen = reports.iter().all(Option::is_some);
    let reported = reports.into_iter().flatten().find(|report| *report != (None, None));
    if reported.is_some() || are_both_seen {
        (legacy.failure_reason, legacy.failure_message) = reported.unwrap_or_default();
    }
}

/// For infrastructure that has come up, and whose owner is not being deleted. To old clients its loss is a failure.
pub fn report_loss<R>(infrastructure: Option<&ExternalLookup<R>>, legacy: &mut LegacyStatus) {
    if let Some(lost @ ExternalLookup::Absent(..)) = infrastructure {
        legacy.failure_reason.get_or_insert_with(|| "InvalidConfiguration".to_owned());
        legacy.failure_message.get_or_insert_with(|| mirror(lost, condition::READY, true).message);
    }
}

/// Deletes the object. Until it is gone, returns what the wait is for.
pub fn remove<K: Clone, R>(plan: &mut Plan<K>, referent: Option<&ExternalLookup<R>>) -> Option<String> {
    match referent? {
        ExternalLookup::Found(provided) => {
            plan.write(Write::delete(&provided.kind, &provided.metadata));
            Some(format!("Waiting for {} to be deleted", provided.title()))
        }
        ExternalLookup::Absent(..) | ExternalLookup::Unusable(Unusable { reason: CLAIMED, .. }) => None,
        ExternalLookup::Unusable(unusable) => Some(unusable.message.clone()),
    }
}

/// Has the API server confirm that an object which the cache lacks does not exist.
pub fn confirm_gone<R>(referent: Option<&ExternalLookup<R>>) -> Option<Precondition> {
    match referent? {
        ExternalLookup::Absent(kind, key) => Some(Precondition::absent(kind, key.clone())),
        _ => None,
    }
}
