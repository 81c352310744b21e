//! Merge patches, and what becomes of one that someone keeps undoing.

use serde_json::Value;

use super::{Request, UPDATE_MANAGER, WriteError, Written, patch_params};
use crate::client::Mutation;
use crate::conflict::{Claim, Target};
use crate::fields::Path;

impl Request<'_> {
    pub(crate) async fn patch(
        &self,
        is_status: bool,
        uid: &str,
        version: &str,
        known_owners: &[String],
        mut body: Value,
    ) -> Result<Written, WriteError> {
        // The version is the guard. A workload cluster's server may give its objects no UID.
        if version.is_empty() || (uid.is_empty() && !self.write.is_for_workload) {
            return Err(WriteError::Stale("the object was not read from the server".to_owned()));
        }
        self.resolve_owners(&mut body, known_owners, false).await?;
        let target = self.target(uid, UPDATE_MANAGER);
        // Half a status would contradict itself, so it counts as one field.
        let paths: Vec<Path> = if is_status { vec![Path::of(&["status"])] } else { Path::in_patch(&body) };
        let claims = paths.into_iter().map(|path| Claim::in_patch(&target, path, &body)).collect();
        let (to_write, to_hold) = self.conflicts.lock().judge(&target, claims, self.backoff);
        self.name_rivals(&target).await;
        if to_hold.iter().any(|held| !self.can_wait(&held.path, &body, known_owners)) {
            return Err(WriteError::Contested);
        }
        if to_write.is_empty() {
            return Ok(Written::Skipped);
        }
        to_hold.iter().for_each(|held| held.path.put(&mut body, Value::Null));

        body["metadata"]["resourceVersion"] = version.into();
        let build = if is_status { Mutation::merge_patch_status } else { Mutation::merge_patch };
        let written = self.store(build(&target.kind, &target.key, &patch_params(), &body)?).await?;
        self.conflicts.lock().record(&to_write, self.backoff);
        Ok(written)
    }

    /// Whether the plan may go on without this field. Any other may be what makes a later write safe: a finalizer, a
    /// hook, a cordon, or an owner's release of what it must not take with it.
    fn can_wait(&self, path: &Path, body: &Value, known_owners: &[String]) -> bool {
        let owners: &[Value] = body["metadata"]["ownerReferences"].as_array().map_or(&[], Vec::as_slice);
        let keeps_owners = || known_owners.iter().all(|uid| owners.iter().any(|owner| owner["uid"] == **uid));
        let is_for_node = self.write.is_for_workload && self.write.kind.name == "Node";
        path.is_within(&["metadata", "labels"])
            || (path.is_within(&["metadata", "ownerReferences"]) && keeps_owners())
            || (is_for_node
                && (path.is_within(&["metadata", "annotations"]) || path.is_within(&["spec", "taints"])))
    }

    /// The cache keeps no `managedFields`. If they cannot be read, the conflict is reported without a name.
    async fn name_rivals(&self, target: &Target) {
        if !self.conflicts.lock().has_news(target) {
            return;
        }
        let json: Option<String> = self.cache.client().get(&target.kind, &target.key).await.ok().flatten();
        if let Some(live) = json.and_then(|json| serde_json::from_str::<Value>(&json).ok()) {
            self.conflicts.lock().blame(target, &live);
        }
    }
}
