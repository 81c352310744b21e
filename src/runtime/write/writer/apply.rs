//! Server-side apply: sends only what would change something, and leaves contested fields alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use capstan_meta::fingerprint::digest;
use capstan_meta::names::{annotation, field_manager, group};
use capstan_meta::{OwnerReference, is_same_owner};
use kube::api::PatchParams;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{WriteError, WriteRequest, Written, patch_params};
use crate::cache::Entry;
use crate::client::{ApiError, Mutation, dry_run};
use crate::conflict::{FieldChange, SplitChanges, WriteTarget};
use crate::fields::{
    self, Applied, AppliedAnnotation, Difference, LastApplied, Path, Tolerance, intent_digest, managers,
};
use crate::telemetry::METRICS;
use crate::write::Write;

/// An apply to an object that exists.
struct ApplyToExisting<'a> {
    request: &'a WriteRequest<'a>,
    target: WriteTarget,
    body: Value,
    /// The digest of `body`: see [`intent_digest`].
    intent: u64,
    applied_annotation: Option<AppliedAnnotation>,
}

impl WriteRequest<'_> {
    pub(crate) async fn apply(
        &self,
        manager: &'static str,
        uid: Option<&str>,
        version: &str,
        body: Value,
    ) -> Result<Written, WriteError> {
        let Write { kind, key, .. } = self.write;
        let cached = self.cache.peek(kind, key);
        if cached.as_ref().is_some_and(|cached| Some(cached.uid.as_str()) != uid) || uid == Some("") {
            return Err(name_taken());
        }
        let mut body = self.with_type_and_name(body);
        self.resolve_owners(&mut body, &[], uid.is_none()).await?;
        let (intent, applied_annotation) =
            (intent_digest(&body), AppliedAnnotation::for_applying(manager, kind, &body));
        if let Some(applied_annotation) = &applied_annotation {
            applied_annotation.attach_to(&mut body);
        }
        let Some(uid) = uid else {
            return self
                .force_apply(manager, version, body, LastApplied { intent, is_still_applied: true })
                .await;
        };
        // Given a UID, the server refuses to create.
        body["metadata"]["uid"] = uid.into();
        ApplyToExisting { request: self, target: self.target(uid, manager), body, intent, applied_annotation }
            .send(version, cached)
            .await
    }

    /// Sends the apply with `force`, and records it in the cache.
    async fn force_apply(
        &self,
        manager: &str,
        version: &str,
        mut body: Value,
        last_applied: LastApplied,
    ) -> Result<Written, WriteError> {
        body["metadata"]["resourceVersion"] = version.into();
        let apply =
            Mutation::apply(&self.write.kind, &self.write.key, &PatchParams::apply(manager).force(), &body)?;
        let written = match self.store(apply).await {
            Err(WriteError::Api(error)) if error.to_string().contains("metadata.uid") => {
                return Err(name_taken());
            }
            result => result?,
        };
        if let Written::Stored { version, .. } = &written {
            self.record_applied(manager, version, last_applied);
        }
        Ok(written)
    }

    /// Records `last_applied`, which describes the object at `version`. Returns the cache's entry, if it is still at
    /// that version.
    fn record_applied(&self, manager: &str, version: &str, last_applied: LastApplied) -> Option<Arc<Entry>> {
        let cached = self.cache.peek(&self.write.kind, &self.write.key)?;
        let is_current = cached.version.to_string() == version;
        for applied in cached.applied.lock().iter_mut().filter(|applied| applied.manager == digest(&manager))
        {
            applied.last = Some(LastApplied {
                is_still_applied: last_applied.is_still_applied && is_current,
                ..last_applied
            });
        }
        is_current.then_some(cached)
    }
}

impl ApplyToExisting<'_> {
    /// Skips the apply if the cache proves that it changes nothing, and sends it if only the intent has changed.
    /// Otherwise a dry run decides.
    async fn send(mut self, version: &str, cached: Option<Arc<Entry>>) -> Result<Written, WriteError> {
        let (request, target, intent) = (self.request, &self.target, &self.intent);
        let applied: Option<Applied> = cached.as_ref().and_then(|cached| cached.applied_by(target.manager));
        let fully_applied = LastApplied { intent: *intent, is_still_applied: true };
        let contested: Vec<Path> = request.conflicts.lock().contested(target);
        request.conflicts.lock().end_outdated_conflicts(target, &self.body);
        if let (Some(cached), Some(applied)) = (&cached, &applied)
            && applied.is_applied(*intent)
        {
            request.record_applied(target.manager, &cached.version.to_string(), fully_applied);
            if applied.owns_all() {
                request.conflicts.lock().set_drift(target, Vec::new());
            }
            return Ok(Written::Skipped);
        }
        if cached
            .is_some_and(|cached| request.conflicts.lock().skip_again(target, self.dry_run_inputs(&cached)))
        {
            return Ok(Written::Skipped);
        }

        // If the last intent is still applied, the difference comes from our new intent, and needs no dry run.
        let last: Option<LastApplied> = applied.as_ref().and_then(|applied| applied.last);
        let is_own_change =
            contested.is_empty() && applied.as_ref().is_some_and(Applied::is_last_still_applied);
        if is_own_change {
            request.conflicts.lock().set_drift(target, Vec::new());
        }
        if is_own_change
            && (self.applied_annotation.is_none() || applied.is_some_and(|applied| applied.owns_all()))
        {
            return request.force_apply(target.manager, version, self.body, fully_applied).await;
        }

        let (mut live, mut version) = (self.read_live().await?, version.to_owned());
        if let Some(patch) = replace_restored_controller(&live, &self.body) {
            version = self.patch_before_apply(patch, &version).await?;
            live = self.read_live().await?;
        }
        if managers::are_lost(&live) {
            let records = managers::repaired(&live, &self.dry_run(&version).await?, target.manager);
            version =
                self.patch_before_apply(json!({"metadata": {"managedFields": records}}), &version).await?;
            live = self.read_live().await?;
        }
        let applied_annotation =
            AppliedAnnotation::read_from(&live).filter(|_| self.applied_annotation.is_some());
        if let (Some(old), Some(new)) = (&applied_annotation, &mut self.applied_annotation) {
            new.restored.clone_from(&old.restored);
            new.attach_to(&mut self.body);
        }
        if let Some(patch) = applied_annotation
            .and_then(|old| old.removal_patch(target.manager, &live, &self.body, &contested))
        {
            version = self.patch_before_apply(patch, &version).await?;
            live = self.read_live().await?;
        }
        if is_own_change {
            return request.force_apply(target.manager, &version, self.body, fully_applied).await;
        }
        self.apply_if_different(&live, &version, last).await
    }

    /// Makes a dry run, and writes if a field would change that is neither attributed to a provider nor skipped because
    /// of a conflict.
    async fn apply_if_different(
        mut self,
        live: &Value,
        version: &str,
        last: Option<LastApplied>,
    ) -> Result<Written, WriteError> {
        let (request, manager) = (self.request, self.target.manager);
        let live_version: &str = live["metadata"]["resourceVersion"].as_str().unwrap_or_default();
        let (current, desired) = (
            fields::without_writer_annotations(live),
            fields::without_writer_annotations(&self.dry_run(live_version).await?),
        );
        let tolerance = self.tolerance(live, last);
        let differences = fields::differences(&current, &desired, manager, tolerance).into_iter();
        let was_reverted = tolerance != Tolerance::Exact;
        let mut changes: Vec<FieldChange> =
            differences.map(|it| FieldChange::in_apply(&self.target, it, &self.body, was_reverted)).collect();
        let mut drift = BTreeMap::new();
        if tolerance == Tolerance::EmptyValuesAndDefaults && self.applied_annotation.is_some() {
            drift = fields::drift(&current, &desired, manager);
            changes.extend(self.changes_to_undo_drift(&drift, live).await?);
        }
        let SplitChanges { to_write, to_skip } = {
            let mut conflicts = request.conflicts.lock();
            let split = conflicts.split_changes(&self.target, changes, request.backoff);
            conflicts.identify_other_managers(&self.target, live);
            // Any write undoes the drift too.
            let accepted_drift =
                if split.to_write.is_empty() { drift.into_keys().collect() } else { Vec::new() };
            conflicts.set_drift(&self.target, accepted_drift);
            split
        };
        let last_applied = LastApplied { intent: self.intent, is_still_applied: to_skip.is_empty() };
        if to_write.is_empty() {
            if let Some(cached) = request.record_applied(manager, live_version, last_applied) {
                request.conflicts.lock().record_dry_run(&self.target, self.dry_run_inputs(&cached));
            }
            return Ok(Written::Skipped);
        }
        if live_version != version {
            return Err(WriteError::Stale("the object has changed".to_owned()));
        }
        for FieldChange { path, .. } in &to_skip {
            // Leaving out a field that we still own would delete it. Its parents stay even if they are then empty,
            // since the server removes a map that was declared along with all that others have put into it.
            let is_ours = fields::owners(live, path).any(|record| record["manager"] == manager);
            path.put(&mut self.body, if is_ours { path.get(live).clone() } else { Value::Null });
        }
        let written = request.force_apply(manager, version, self.body, last_applied).await?;
        request.conflicts.lock().record_written(&to_write, request.backoff);
        Ok(written)
    }

    async fn read_live(&self) -> Result<Value, WriteError> {
        let WriteTarget { kind, key, uid, .. } = &self.target;
        match self.request.cache.refresh(kind, key).await? {
            Some((found, json)) if found.uid == *uid => {
                Ok(serde_json::from_str(&json).map_err(ApiError::from)?)
            }
            Some(_) => Err(name_taken()),
            None => Err(WriteError::Stale("the object is gone".to_owned())),
        }
    }

    async fn dry_run(&self, version: &str) -> Result<Value, ApiError> {
        let WriteTarget { kind, key, manager, .. } = &self.target;
        let mut body = self.body.clone();
        body["metadata"]["resourceVersion"] = version.into();
        // A provider's webhook would refuse to put an empty list back into an immutable template.
        if *manager == field_manager::TOPOLOGY {
            fields::annotate(&mut body, annotation::DRY_RUN, "");
        }
        dry_run(self.request.cache.client(), manager, kind, key, body).await
    }

    /// Differences are tolerated only if the intent is unchanged. If neither the cache nor the annotation has the last
    /// intent, as after a take-over, it is assumed to be unchanged.
    fn tolerance(&self, live: &Value, last: Option<LastApplied>) -> Tolerance {
        let matches_cache: Option<bool> = last.map(|last| last.intent == self.intent);
        let matches_annotation = AppliedAnnotation::read_from(live)
            .zip(self.applied_annotation.as_ref())
            .map(|(old, new)| old.digest == new.digest);
        match (matches_cache, matches_annotation) {
            (Some(false) | None, Some(false)) | (Some(false), None) => Tolerance::Exact,
            // No provider fills in Cluster API's own kinds.
            _ if self.target.kind.group == group::CORE => Tolerance::EmptyValues,
            _ => Tolerance::EmptyValuesAndDefaults,
        }
    }

    /// The changes that undo drift. Each field is put back once, which the annotation records. If the drift returns, it
    /// is attributed to the provider.
    async fn changes_to_undo_drift(
        &mut self,
        drift: &BTreeMap<String, Path>,
        live: &Value,
    ) -> Result<Vec<FieldChange>, ApiError> {
        // An object without the annotation was taken over from Cluster API, and its drift is accepted.
        let Some(mut applied_annotation) =
            self.applied_annotation.clone().filter(|_| AppliedAnnotation::read_from(live).is_some())
        else {
            return Ok(Vec::new());
        };
        let mut changes: Vec<FieldChange> = Vec::new();
        for (field, path) in drift {
            let difference = Difference { path: path.clone(), is_ownership_only: false };
            let change = FieldChange::in_apply(&self.target, difference, &self.body, true);
            // Taking a provider's new default away, even for a moment, could replace Machines across a fleet.
            if !change.replaces_machines
                && applied_annotation.restore(field)
                && changes.iter().all(|it| it.path != *path)
            {
                changes.push(change);
            }
        }
        if changes.is_empty() {
            return Ok(changes);
        }
        // Unlike the first dry run, this one does not tell a provider's webhook to allow a change to what is immutable.
        let WriteTarget { kind, key, manager, .. } = &self.target;
        match dry_run(self.request.cache.client(), manager, kind, key, self.body.clone()).await {
            Ok(_) => applied_annotation.attach_to(&mut self.body),
            Err(error) if matches!(error.code(), Some(400 | 403 | 422)) => changes.clear(),
            Err(error) => return Err(error),
        }
        Ok(changes)
    }

    /// Patches what an apply cannot change. Returns the new version.
    async fn patch_before_apply(&self, mut patch: Value, version: &str) -> Result<String, WriteError> {
        patch["metadata"]["resourceVersion"] = version.into();
        let WriteTarget { kind, key, .. } = &self.target;
        let result = self.request.store(Mutation::merge_patch(kind, key, &patch_params(), &patch)?).await;
        METRICS.count_write("patch", &self.target.kind.name, super::label(&result));
        match result? {
            Written::Stored { version, .. } => Ok(version),
            _ => Err(WriteError::Stale("the object is gone".to_owned())),
        }
    }

    /// A digest of all that the result of a dry run depends on.
    fn dry_run_inputs(&self, cached: &Entry) -> u64 {
        digest(&(self.intent, cached.applied_fingerprint))
    }
}

/// A restore leaves the old UID in the reference to an object's controller. An apply merges references by UID, so it would
/// add a second controller, which the API server refuses. Returns a patch that replaces the old reference.
fn replace_restored_controller(live: &Value, body: &Value) -> Option<Value> {
    let references_of =
        |object: &Value| Vec::<OwnerReference>::deserialize(&object["metadata"]["ownerReferences"]).ok();
    let new: OwnerReference = references_of(body)?.into_iter().find(|it| it.controller == Some(true))?;
    let mut references: Vec<OwnerReference> = references_of(live)?;
    let old: &mut OwnerReference = references.iter_mut().find(|it| it.controller == Some(true))?;
    if !is_same_owner(old, &new) || old.uid == new.uid {
        return None;
    }
    *old = new;
    Some(json!({"metadata": {"ownerReferences": references}}))
}

fn name_taken() -> WriteError {
    WriteError::Stale("another object has this name".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn controlled_by(api_version: &str, name: &str, uid: &str) -> Value {
        json!({"metadata": {"ownerReferences": [
            {"apiVersion": "v1", "kind": "ConfigMap", "name": "other", "uid": "0"},
            {"apiVersion": api_version, "kind": "Pool", "name": name, "uid": uid, "controller": true},
        ]}})
    }

    #[test]
    fn only_a_reference_to_an_earlier_uid_of_the_same_controller_is_replaced() {
        let body = controlled_by("example.com/v2", "a", "new");
        let patch = |live| replace_restored_controller(&live, &body);
        assert_eq!(patch(controlled_by("example.com/v1", "a", "old")), Some(body.clone()));
        assert_eq!(patch(controlled_by("example.com/v1", "a", "new")), None);
        assert_eq!(patch(controlled_by("example.com/v2", "b", "old")), None);
        assert_eq!(patch(controlled_by("example.org/v2", "a", "old")), None);
    }
}
