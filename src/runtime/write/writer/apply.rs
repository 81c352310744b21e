//! Server-side apply: sends only what would change something, and leaves contested fields alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use capstan_meta::fingerprint::digest;
use capstan_meta::names::{annotation, field_manager, group};
use kube::api::PatchParams;
use serde_json::{Value, json};

use super::{Request, WriteError, Written, patch_params};
use crate::cache::Entry;
use crate::client::{ApiError, Mutation, dry_run};
use crate::conflict::{Claim, Target};
use crate::fields::{
    self, Applied, Difference, LastApplied, Leniency, Path, Receipt, intent_digest, managers,
};
use crate::telemetry::METRICS;
use crate::write::Write;

/// An apply to an object that exists.
struct Update<'a> {
    request: &'a Request<'a>,
    target: Target,
    body: Value,
    intent: u64,
    receipt: Option<Receipt>,
}

impl Request<'_> {
    pub(crate) async fn apply(
        &self,
        manager: &'static str,
        uid: Option<&str>,
        version: &str,
        body: Value,
    ) -> Result<Written, WriteError> {
        let Write { kind, key, .. } = self.write;
        let held = self.cache.peek(kind, key);
        if held.as_ref().is_some_and(|held| Some(held.uid.as_str()) != uid) || uid == Some("") {
            return Err(namesake());
        }
        let mut body = self.identified(body);
        self.resolve_owners(&mut body, &[], uid.is_none()).await?;
        let (intent, receipt) = (intent_digest(&body), Receipt::for_applying(manager, kind, &body));
        receipt.iter().for_each(|receipt| receipt.attach_to(&mut body));
        let Some(uid) = uid else {
            return self.force(manager, version, body, LastApplied { intent, is_in_force: true }).await;
        };
        // Given a UID, the server refuses to create.
        body["metadata"]["uid"] = uid.into();
        Update { request: self, target: self.target(uid, manager), body, intent, receipt }
            .send(version, held)
            .await
    }

    async fn force(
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
                return Err(namesake());
            }
            result => result?,
        };
        if let Written::Stored { version, .. } = &written {
            self.remember(manager, version, last_applied);
        }
        Ok(written)
    }

    /// `last_applied` is true of the object at `version`. Returns the cache's entry, if it is still at that version.
    fn remember(&self, manager: &str, version: &str, last_applied: LastApplied) -> Option<Arc<Entry>> {
        let held = self.cache.peek(&self.write.kind, &self.write.key)?;
        let is_current = held.version.to_string() == version;
        for applied in held.applied.lock().iter_mut().filter(|applied| applied.manager == digest(&manager)) {
            applied.last =
                Some(LastApplied { is_in_force: last_applied.is_in_force && is_current, ..last_applied });
        }
        is_current.then_some(held)
    }
}

impl Update<'_> {
    async fn send(mut self, version: &str, held: Option<Arc<Entry>>) -> Result<Written, WriteError> {
        let (request, target, intent) = (self.request, &self.target, &self.intent);
        let applied: Option<Applied> = held.as_ref().and_then(|held| held.applied_by(target.manager));
        let in_force = LastApplied { intent: *intent, is_in_force: true };
        let contested: Vec<Path> = request.conflicts.lock().contested(target);
        request.conflicts.lock().follow(target, &self.body);
        if let (Some(held), Some(applied)) = (&held, &applied)
            && applied.is(*intent)
        {
            request.remember(target.manager, &held.version.to_string(), in_force);
            if applied.owns_all() {
                request.conflicts.lock().set_drift(target, Vec::new());
            }
            return Ok(Written::Skipped);
        }
        if held.is_some_and(|held| request.conflicts.lock().hold_again(target, self.basis(&held))) {
            return Ok(Written::Skipped);
        }

        // If the last intent is still in force, the difference is ours, and needs no dry run.
        let last: Option<LastApplied> = applied.as_ref().and_then(|applied| applied.last);
        let is_own_change = contested.is_empty() && applied.as_ref().is_some_and(Applied::is_undisturbed);
        if is_own_change {
            request.conflicts.lock().set_drift(target, Vec::new());
        }
        if is_own_change && (self.receipt.is_none() || applied.is_some_and(|applied| applied.owns_all())) {
            return request.force(target.manager, version, self.body, in_force).await;
        }

        let (mut live, mut version) = (self.read_live().await?, version.to_owned());
        if managers::are_lost(&live) {
            let records = managers::repaired(&live, &self.dry_run(&version).await?, target.manager);
            version = self.prepare(json!({"metadata": {"managedFields": records}}), &version).await?;
            live = self.read_live().await?;
        }
        let receipt = Receipt::on(&live).filter(|_| self.receipt.is_some());
        if let (Some(old), Some(new)) = (&receipt, &mut self.receipt) {
            new.restored.clone_from(&old.restored);
            new.attach_to(&mut self.body);
        }
        if let Some(patch) =
            receipt.and_then(|old| old.removal(target.manager, &live, &self.body, &contested))
        {
            version = self.prepare(patch, &version).await?;
            live = self.read_live().await?;
        }
        if is_own_change {
            return request.force(target.manager, &version, self.body, in_force).await;
        }
        self.reconcile(&live, &version, last).await
    }

    /// Asks the server what would change, and writes if any of that is neither a provider's doing nor held back.
    async fn reconcile(
        mut self,
        live: &Value,
        version: &str,
        last: Option<LastApplied>,
    ) -> Result<Written, WriteError> {
        let (request, manager) = (self.request, self.target.manager);
        let live_version: &str = live["metadata"]["resourceVersion"].as_str().unwrap_or_default();
        let (found, wanted) =
            (fields::without_notes(live), fields::without_notes(&self.dry_run(live_version).await?));
        let leniency = self.leniency(live, last);
        let differences = fields::differences(&found, &wanted, manager, leniency).into_iter();
        let restores = leniency != Leniency::Nothing;
        let mut claims: Vec<Claim> =
            differences.map(|it| Claim::in_apply(&self.target, it, &self.body, restores)).collect();
        let mut drift = BTreeMap::new();
        if leniency == Leniency::EmptiesAndDefaults && self.receipt.is_some() {
            drift = fields::drift(&found, &wanted, manager);
            claims.extend(self.claims_against(&drift, live).await?);
        }
        let (to_write, to_hold) = {
            let mut conflicts = request.conflicts.lock();
            let ruling = conflicts.judge(&self.target, claims, request.backoff);
            conflicts.blame(&self.target, live);
            // Any write undoes the drift too.
            let left = if ruling.0.is_empty() { drift.into_keys().collect() } else { Vec::new() };
            conflicts.set_drift(&self.target, left);
            ruling
        };
        let last_applied = LastApplied { intent: self.intent, is_in_force: to_hold.is_empty() };
        if to_write.is_empty() {
            if let Some(held) = request.remember(manager, live_version, last_applied) {
                request.conflicts.lock().settle(&self.target, self.basis(&held));
            }
            return Ok(Written::Skipped);
        }
        if live_version != version {
            return Err(WriteError::Stale("the object has changed".to_owned()));
        }
        for Claim { path, .. } in &to_hold {
            // Leaving out a field that we still own would delete it. Its parents stay even if they are then empty,
            // since the server removes a map that was declared along with all that others have put into it.
            let is_ours = fields::owners(live, path).any(|record| record["manager"] == manager);
            path.put(&mut self.body, if is_ours { path.get(live).clone() } else { Value::Null });
        }
        let written = request.force(manager, version, self.body, last_applied).await?;
        request.conflicts.lock().record(&to_write, request.backoff);
        Ok(written)
    }

    async fn read_live(&self) -> Result<Value, WriteError> {
        let Target { kind, key, uid, .. } = &self.target;
        match self.request.cache.refresh(kind, key).await? {
            Some((found, json)) if found.uid == *uid => {
                Ok(serde_json::from_str(&json).map_err(ApiError::from)?)
            }
            Some(_) => Err(namesake()),
            None => Err(WriteError::Stale("the object is gone".to_owned())),
        }
    }

    async fn dry_run(&self, version: &str) -> Result<Value, ApiError> {
        let Target { kind, key, manager, .. } = &self.target;
        let mut body = self.body.clone();
        body["metadata"]["resourceVersion"] = version.into();
        // A provider's webhook would refuse to put an empty list back into an immutable template.
        if *manager == field_manager::TOPOLOGY {
            fields::annotate(&mut body, annotation::DRY_RUN, "");
        }
        dry_run(self.request.cache.client(), manager, kind, key, body).await
    }

    /// With neither a memory nor a receipt, as after a take-over, the intent is taken to be the same.
    fn leniency(&self, live: &Value, last: Option<LastApplied>) -> Leniency {
        let is_remembered: Option<bool> = last.map(|last| last.intent == self.intent);
        let is_receipted =
            Receipt::on(live).zip(self.receipt.as_ref()).map(|(old, new)| old.digest == new.digest);
        match (is_remembered, is_receipted) {
            (Some(false) | None, Some(false)) | (Some(false), None) => Leniency::Nothing,
            // No provider fills in Cluster API's own kinds.
            _ if self.target.kind.group == group::CORE => Leniency::Empties,
            _ => Leniency::EmptiesAndDefaults,
        }
    }

    /// Drift is put back once, and the receipt records that. If it returns, it is the provider's.
    async fn claims_against(
        &mut self,
        drift: &BTreeMap<String, Path>,
        live: &Value,
    ) -> Result<Vec<Claim>, ApiError> {
        // An object that has no receipt was inherited as it is.
        let Some(mut receipt) = self.receipt.clone().filter(|_| Receipt::on(live).is_some()) else {
            return Ok(Vec::new());
        };
        let mut claims: Vec<Claim> = Vec::new();
        for (field, path) in drift {
            let difference = Difference { path: path.clone(), is_in_ownership: false };
            let claim = Claim::in_apply(&self.target, difference, &self.body, true);
            // Taking a provider's new default away, even for a moment, could replace Machines across a fleet.
            if !claim.replaces_machines && receipt.restore(field) && claims.iter().all(|it| it.path != *path)
            {
                claims.push(claim);
            }
        }
        if claims.is_empty() {
            return Ok(claims);
        }
        // Unlike the first dry run, this one does not tell a provider's webhook to allow a change to what is immutable.
        let Target { kind, key, manager, .. } = &self.target;
        match dry_run(self.request.cache.client(), manager, kind, key, self.body.clone()).await {
            Ok(_) => receipt.attach_to(&mut self.body),
            Err(error) if matches!(error.code(), Some(400 | 403 | 422)) => claims.clear(),
            Err(error) => return Err(error),
        }
        Ok(claims)
    }

    /// Patches what an apply cannot change. Returns the new version.
    async fn prepare(&self, mut patch: Value, version: &str) -> Result<String, WriteError> {
        patch["metadata"]["resourceVersion"] = version.into();
        let Target { kind, key, .. } = &self.target;
        let result = self.request.store(Mutation::merge_patch(kind, key, &patch_params(), &patch)?).await;
        METRICS.count_write("patch", &self.target.kind.name, super::label(&result));
        match result? {
            Written::Stored { version, .. } => Ok(version),
            _ => Err(WriteError::Stale("the object is gone".to_owned())),
        }
    }

    fn basis(&self, held: &Entry) -> u64 {
        digest(&(self.intent, held.content))
    }
}

fn namesake() -> WriteError {
    WriteError::Stale("another object has this name".to_owned())
}
