//! Sends merge patches, without the fields that another writer keeps reverting.

use serde_json::Value;

use super::{UPDATE_MANAGER, WriteError, WriteRequest, Written, patch_params};
use crate::client::Mutation;
use crate::conflict::{FieldChange, SplitChanges, WriteTarget};
use crate::fields::Path;

impl WriteRequest<'_> {
    pub(crate) async fn patch(
        &self,
        is_status: bool,
        uid: &str,
        version: &str,
        known_owners: &[String],
        mut body: Value,
    ) -> Result<Written, WriteError> {
        // The resource version protects against stale writes. A workload cluster's server may give its objects no UID.
        if version.is_empty() || (uid.is_empty() && !self.write.is_for_workload) {
            return Err(WriteError::Stale("the object was not read from the server".to_owned()));
        }
        self.resolve_owners(&mut body, known_owners, false).await?;
        let target = self.target(uid, UPDATE_MANAGER);
        // Half a status would contradict itself, so it counts as one field.
        let paths: Vec<Path> = if is_status { vec![Path::of(&["status"])] } else { Path::in_patch(&body) };
        let changes = paths.into_iter().map(|path| FieldChange::in_patch(&target, path, &body)).collect();
        let SplitChanges { to_write, to_skip } =
            self.conflicts.lock().split_changes(&target, changes, self.backoff);
        self.look_up_other_managers(&target).await;
        if to_skip.iter().any(|skipped| !self.can_be_skipped(&skipped.path, &body, known_owners)) {
            return Err(WriteError::Contested);
        }
        if to_write.is_empty() {
            return Ok(Written::Skipped);
        }
        to_skip.iter().for_each(|skipped| skipped.path.put(&mut body, Value::Null));

        body["metadata"]["resourceVersion"] = version.into();
        let build = if is_status { Mutation::merge_patch_status } else { Mutation::merge_patch };
        let written = self.store(build(&target.kind, &target.key, &patch_params(), &body)?).await?;
        self.conflicts.lock().record_written(&to_write, self.backoff);
        Ok(written)
    }

    /// Whether the plan may go on without this field. Any field that is not listed here may be what makes a later write
    /// safe: a finalizer, a hook, a cordon, or the removal of an owner reference that would otherwise get the object
    /// garbage-collected.
    fn can_be_skipped(&self, path: &Path, body: &Value, known_owners: &[String]) -> bool {
        let owners: &[Value] = body["metadata"]["ownerReferences"].as_array().map_or(&[], Vec::as_slice);
        let keeps_owners = || known_owners.iter().all(|uid| owners.iter().any(|owner| owner["uid"] == **uid));
        let is_for_node = self.write.is_for_workload && self.write.kind.name == "Node";
        path.is_within(&["metadata", "labels"])
            || (path.is_within(&["metadata", "ownerReferences"]) && keeps_owners())
            || (is_for_node
                && (path.is_within(&["metadata", "annotations"]) || path.is_within(&["spec", "taints"])))
    }

    /// Looks up the other field manager of a new conflict on the API server, because the cache keeps no
    /// `managedFields`. If they cannot be read, the conflict is reported without a name.
    async fn look_up_other_managers(&self, target: &WriteTarget) {
        if !self.conflicts.lock().has_new_conflict(target) {
            return;
        }
        let json: Option<String> = self.cache.client().get(&target.kind, &target.key).await.ok().flatten();
        if let Some(live) = json.and_then(|json| serde_json::from_str::<Value>(&json).ok()) {
            self.conflicts.lock().identify_other_managers(target, &live);
        }
    }
}
