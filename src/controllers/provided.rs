//! What a controller does with the provider's objects that its own object refers to.

use std::cmp::Reverse;

use crate::api::conditions::{Severity, Truth, Verdict};
use crate::api::names::{condition, label};
use crate::api::{
    Cluster, LegacyStatus, Machine, MachinePool, MetaExt, ObjectMeta, ObjectRef, OwnerReference, Resource,
};
use crate::contract::{Definition, Provided, ProviderKind, Referent, Role, Unusable};
use crate::runtime::{Hold, Index, Owner, Plan, View, Write};

const CLAIMED: &str = "OwnedByAnother";

/// A provider's kind at the version that a reference names.
pub async fn kind_at(
    view: &View,
    api_version: &str,
    kind: &str,
) -> Result<Result<ProviderKind, Unusable>, Hold> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let definitions =
        view.find::<Definition>(Index::Defines { group: group.to_owned(), kind: kind.to_owned() }).await?;
    Ok(ProviderKind::resolve_at(group, version, kind, definitions.iter().map(AsRef::as_ref)))
}

/// Reads an object that has one user. If it belongs to another Cluster, Machine or MachinePool, it is neither used
/// nor deleted: a mistyped reference must not cost someone else their machines.
pub async fn exclusive<K: Resource, R: Role>(
    view: &View,
    user: &K,
    reference: Option<&ObjectRef>,
) -> Result<Option<Referent<R>>, Hold> {
    let Some(reference) = reference else { return Ok(None) };
    exclusive_one(view, user, reference).await.map(Some)
}

/// [`exclusive`] for a reference that is required.
pub async fn exclusive_one<K: Resource, R: Role>(
    view: &View,
    user: &K,
    reference: &ObjectRef,
) -> Result<Referent<R>, Hold> {
    let referent = view.referent::<R>(&user.meta().key().namespace, reference).await?;
    let Some(provided) = referent.found() else { return Ok(referent) };
    let owners = provided.metadata.owners();
    if owners.iter().any(|owner| Owner::of(user).is_named_by(owner)) {
        return Ok(referent);
    }
    for owner in owners {
        if has_claim(view, user, owner, reference).await? {
            let message = format!("{} belongs to {} {}", provided.title(), owner.kind, owner.name);
            return Ok(Referent::Unusable(Unusable { reason: CLAIMED, message }));
        }
    }
    Ok(referent)
}

async fn has_claim<K: Resource>(
    view: &View,
    user: &K,
    owner: &OwnerReference,
    reference: &ObjectRef,
) -> Result<bool, Hold> {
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
pub fn adopt<R>(provided: &Provided<R>, cluster: &str, own: impl FnOnce(&mut ObjectMeta)) -> Option<Write> {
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
pub fn mirror<R>(referent: &Referent<R>, r#type: &str, came_up: bool) -> Verdict {
    match referent {
        Referent::Found(provided) => match provided.condition(r#type) {
            Some(verdict) if verdict.is_true() || !verdict.message.is_empty() => verdict,
            Some(verdict) => verdict.saying(failure_of(provided).unwrap_or_default()),
            None if came_up => Verdict::yes(r#type),
            None => Verdict::no(format!("Not{type}"))
                .saying(failure_of(provided).unwrap_or_else(|| format!("Waiting for {}", provided.title()))),
        },
        Referent::Absent(kind, key) if came_up => {
            Verdict::no("ObjectDeleted").saying(format!("{} {} has been deleted", kind.name, key.name))
        }
        Referent::Absent(kind, key) => {
            Verdict::no("ObjectDoesNotExist").saying(format!("{} {} does not exist", kind.name, key.name))
        }
        Referent::Unusable(Unusable { reason, message }) => Verdict::unknown(*reason).saying(message),
    }
}

/// Some providers give their cause only as a failure.
fn failure_of<R>(provided: &Provided<R>) -> Option<String> {
    let Verdict { reason, message, .. } = provided.failure.as_ref()?;
    Some(format!("{} has failed: {}", provided.title(), if message.is_empty() { reason } else { message }))
}

/// [`mirror`] for the old condition list, which follows the provider's old Ready condition.
pub fn legacy_mirror<R>(referent: &Referent<R>, came_up: bool, waiting_reason: &str) -> (Verdict, Severity) {
    if let Some(reported) = referent.found().and_then(|found| found.legacy_condition(condition::READY)) {
        return reported;
    }
    let current = mirror(referent, condition::READY, came_up);
    match referent {
        Referent::Unusable(_) => (current, Severity::Info),
        Referent::Absent(..) if came_up => {
            (Verdict::no("Deleted").saying(current.message), Severity::Warning)
        }
        Referent::Found(found) if found.metadata.is_deleting() => {
            (Verdict::no(condition::DELETING), Severity::Info)
        }
        // A provider that keeps no old Ready condition may still report the new one.
        _ if came_up => (current, Severity::Warning),
        _ => (Verdict::no(waiting_reason).saying(current.message), Severity::Info),
    }
}

/// BootstrapConfigReady, and its counterpart in the old list.
pub fn bootstrap_ready<R>(config: Option<&Referent<R>>, has_data: bool) -> (Verdict, (Verdict, Severity)) {
    let verdict = match config {
        Some(config) => {
            let legacy = legacy_mirror(config, has_data, "WaitingForDataSecret");
            return (mirror(config, condition::READY, has_data), legacy);
        }
        None if has_data => Verdict::yes("DataSecretProvided"),
        None => Verdict::no("NotReady").saying("spec.bootstrap has neither configRef nor dataSecretName"),
    };
    (verdict.clone(), (verdict, Severity::Error))
}

/// The old Ready condition repeats the first of its worst parts.
pub fn legacy_summary(parts: impl IntoIterator<Item = (Verdict, Severity)>) -> (Verdict, Severity) {
    let troubled = parts.into_iter().filter(|(part, _)| !part.is_true());
    let worst = troubled.min_by_key(|(part, severity)| (part.status != Truth::False, Reverse(*severity)));
    worst.unwrap_or((Verdict::yes(condition::READY), Severity::Info))
}

/// Passes on the failure that either object reports. Capstan does not act on it, but the cluster autoscaler deletes a
/// Machine that has one. So it is taken back once both objects are seen to report none.
pub fn copy_failure<A, B>(
    first: Option<&Referent<A>>,
    second: Option<&Referent<B>>,
    legacy: &mut LegacyStatus,
) {
    /// `None` if it cannot be told.
    fn failure<R>(referent: Option<&Referent<R>>) -> Option<(Option<String>, Option<String>)> {
        let Some(referent) = referent else { return Some((None, None)) };
        let provided = referent.found()?;
        let [reason, message] = [&provided.failure_reason, &provided.failure_message]
            .map(|text| text.as_ref().filter(|text| !text.is_empty()));
        let message =
            message.map(|text| Verdict::no("").saying(format!("{}: {text}", provided.title())).message);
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
pub fn report_loss<R>(infrastructure: Option<&Referent<R>>, legacy: &mut LegacyStatus) {
    if let Some(lost @ Referent::Absent(..)) = infrastructure {
        legacy.failure_reason.get_or_insert_with(|| "InvalidConfiguration".to_owned());
        legacy.failure_message.get_or_insert_with(|| mirror(lost, condition::READY, true).message);
    }
}

/// Deletes the object. Until it is gone, returns what the wait is for.
pub fn remove<K: Clone, R>(plan: &mut Plan<K>, referent: Option<&Referent<R>>) -> Option<String> {
    match referent? {
        Referent::Found(provided) => {
            plan.write(Write::delete(&provided.kind, &provided.metadata));
            Some(format!("Waiting for {} to be deleted", provided.title()))
        }
        Referent::Absent(..) | Referent::Unusable(Unusable { reason: CLAIMED, .. }) => None,
        Referent::Unusable(unusable) => Some(unusable.message.clone()),
    }
}

/// A live read that stops the plan if an object that the cache lacks does exist.
pub fn confirm_gone<R>(referent: Option<&Referent<R>>) -> Option<Write> {
    match referent? {
        Referent::Absent(kind, key) => Some(Write::confirm_absent(kind, key.clone())),
        _ => None,
    }
}
