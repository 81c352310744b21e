//! Sends each object in the files to the API server as a dry run, and overlays the results on the cache.

use anyhow::{Context, Result, bail, ensure};
use capstan_api::contract::{Contract, ProviderKind};
use capstan_api::fleet::{FleetPolicy, RolloutPlan};
use capstan_api::names::group;
use capstan_api::{
    Cluster, ClusterClass, ControlPlane, Key, Kind, KubeadmControlPlane, MachineDeployment,
    MachineHealthCheck, MachinePool, MachineSet, Resource, conversion,
};
use capstan_controllers::shared::{ClusterApiView, external};
use capstan_runtime::{ApiError, Cache, View, dry_run};
use serde_json::{Value, json};

use super::apply_method::ApplyMethod;
use super::input::Document;
use super::namespaces::{self, Namespaces};
use super::report::{Action, Change};
use super::{admission, diff, server_side};

/// One object from the files, or one that is pruned, as it is stored and as it would be after the apply.
pub(super) struct Edit {
    pub kind: Kind,
    pub key: Key,
    /// `None` if the apply would create the object.
    pub before: Option<Value>,
    pub after: Value,
    /// The index of the object's document among all documents.
    pub position: usize,
    /// True if the files no longer have the object, so that it would be deleted. `after` is then the same as `before`.
    pub is_pruned: bool,
    /// The namespace for dry runs, if the object's own does not exist yet.
    pub stand_in: Option<String>,
}

impl Edit {
    pub(super) fn pruning(kind: Kind, key: Key, stored: Value) -> Self {
        Self {
            kind,
            key,
            before: Some(stored.clone()),
            after: stored,
            position: 0,
            is_pruned: true,
            stand_in: None,
        }
    }

    pub(super) fn change(&self) -> Option<Change> {
        match &self.before {
            _ if self.is_pruned => Some(Change::new(Action::Delete, &self.kind, &self.key)),
            Some(before) => Change::update(&self.kind, &self.key, before, &self.after),
            None => Some(Change::new(Action::Create, &self.kind, &self.key)),
        }
    }

    pub(super) fn is(&self, group: &str, kind: &str, key: &Key) -> bool {
        self.kind.group == group && self.kind.name == kind && self.key == *key
    }
}

pub(super) struct Editor<'a> {
    pub cache: &'a Cache,
    pub view: &'a View,
    pub method: ApplyMethod,
    /// The namespace of objects whose manifest names none.
    pub namespace: &'a str,
    /// The namespace that was given with `-n`.
    pub namespace_flag: Option<String>,
    pub namespaces: &'a Namespaces,
    /// The only namespace that the user may read, or empty if the user may read all.
    pub scope: &'a str,
}

impl Editor<'_> {
    pub(super) async fn overlay(
        &self,
        documents: &[Document],
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Edit>> {
        self.start_typed_caches().await?;
        let mut edits: Vec<Edit> = Vec::new();
        for (position, Document { source, object }) in documents.iter().enumerate() {
            if namespaces::is_namespace(object) {
                continue;
            }
            let text = |pointer: &str| {
                object.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned()
            };
            let title = format!("{} {}", text("/kind"), text("/metadata/name"));
            let edit = self
                .preview_object(object.clone(), &edits)
                .await
                .with_context(|| format!("{source}: {title}"))?;
            match edit {
                Some(edit) => edits.push(Edit { position, ..edit }),
                None => warnings.push(format!("{title} is not previewed: no CRD defines it in a namespace")),
            }
        }
        Ok(edits)
    }

    /// Starts the typed caches of Capstan's kinds. A kind that is first read through its Rust type is cached only once,
    /// so that typed and untyped readers all see the same overlay.
    async fn start_typed_caches(&self) -> Result<()> {
        let view = self.view;
        let (all, ..) = tokio::join!(
            async {
                tokio::try_join!(
                    view.sync::<Cluster>(),
                    view.sync::<ClusterClass>(),
                    view.sync::<MachineDeployment>(),
                    view.sync::<MachineSet>(),
                    view.sync::<MachinePool>(),
                    view.sync::<MachineHealthCheck>(),
                )
            },
            // These CRDs may be missing, so their errors are ignored.
            view.sync::<RolloutPlan>(),
            view.sync::<ControlPlane>(),
            view.sync::<KubeadmControlPlane>(),
        );
        Ok(all.map(drop)?)
    }

    /// Previews one object, given the edits of the `earlier` documents. Returns `None` if no CRD defines its kind in a
    /// namespace.
    async fn preview_object(&self, mut object: Value, earlier: &[Edit]) -> Result<Option<Edit>> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (api_version, kind_name) = (text(&object["apiVersion"]), text(&object["kind"]));
        let is_policy = api_version == FleetPolicy::KIND.api_version() && kind_name == FleetPolicy::KIND.name;
        let provider = match external::kind_at(self.view, &api_version, &kind_name).await? {
            Ok(provider) => Some(provider),
            // This is the one kind without a namespace that bears on a rollout.
            Err(_) if is_policy && self.view.sync::<FleetPolicy>().await.is_ok() => None,
            Err(unusable) if api_version.contains(group::CORE) && !unusable.is_cluster_scoped() => {
                bail!("{}", unusable.message)
            }
            Err(_) => return Ok(None),
        };
        let (kind, key) = match &provider {
            Some(provider) => (provider.kind.clone(), self.key_of(&object)?),
            None => (FleetPolicy::KIND, Key::cluster_scoped(text(&object["metadata"]["name"]))),
        };
        ensure!(!earlier.iter().any(|edit| edit.is(&kind.group, &kind.name, &key)), "it is given twice");
        object["metadata"]["namespace"] = key.namespace.as_str().into();

        let client = self.view.client();
        let before: Option<Value> =
            client.get(&kind, &key).await?.as_deref().map(serde_json::from_str).transpose()?;
        let stand_in = self.namespaces.stand_in_for(&key.namespace).filter(|_| !is_policy);
        let mut edit =
            Edit { kind, key, before, after: Value::Null, position: 0, is_pruned: false, stand_in };
        if let Some(before) = &edit.before {
            object = self.method.request(before, object);
        }
        let dry_run_result = match (self.dry_run(&edit, &object).await, &edit.before) {
            // A dry run needs the right to write. That is not asked of the user for an object that stays as it is.
            (Err(error), Some(before))
                if error.code() == Some(403) && self.is_unchanged(&edit, before, &object).await =>
            {
                Ok(before.clone())
            }
            (result, _) => result,
        };
        if edit.is(group::CORE, &Cluster::KIND.name, &edit.key) && !earlier.is_empty() {
            let stored = edit.before.clone().map(|it| at_version_of(&Cluster::KIND, it)).transpose()?;
            let sent = at_version_of(&Cluster::KIND, self.as_sent(&edit, &object))?;
            if has_edited_class(&edit.key, &sent, earlier) {
                edit.after = self.under_edited_class(&edit, dry_run_result, sent, stored.as_ref()).await?;
                edit = Edit { kind: Cluster::KIND, before: stored, ..edit };
                self.cache.overlay(&edit.kind, &edit.after)?;
                return Ok(Some(edit));
            }
        }
        edit.after = dry_run_result?;
        match provider {
            Some(provider) => self.put_in_cache(provider, &edit).await?,
            None => self.cache.overlay(&edit.kind, &edit.after)?,
        }
        Ok(Some(edit))
    }

    fn key_of(&self, object: &Value) -> Result<Key> {
        let declared = object["metadata"]["namespace"].as_str().filter(|declared| !declared.is_empty());
        let key = Key::new(
            declared.unwrap_or(self.namespace),
            object["metadata"]["name"].as_str().unwrap_or_default(),
        );
        let only = self.namespace_flag.as_deref().or(Some(self.scope).filter(|scope| !scope.is_empty()));
        ensure!(
            only.is_none_or(|only| only == key.namespace),
            "it is in namespace {0}: pass -n {0}",
            key.namespace
        );
        Ok(key)
    }

    async fn dry_run(&self, edit: &Edit, object: &Value) -> Result<Value, ApiError> {
        let (Edit { kind, key, before, .. }, client) = (edit, self.view.client());
        if let Some(stand_in) = &edit.stand_in {
            return namespaces::try_create_in(client, stand_in, kind, key, object).await;
        }
        match (&self.method, before) {
            (ApplyMethod::ClientSide, Some(_)) => client.try_patch(kind, key, object).await,
            (ApplyMethod::ClientSide, None) => client.try_create(kind, key, object).await,
            (ApplyMethod::ServerSide(manager), _) => {
                let applied = dry_run(client, manager, kind, key, object.clone()).await?;
                let migrated = server_side::after_migration(&applied, object);
                let Some(before) = before.as_ref().filter(|_| migrated != applied) else {
                    return Ok(applied);
                };
                // The server puts the defaults back for what was removed.
                let mut patch = diff::content(&migrated);
                diff::mark_removals(&diff::content(before), &mut patch);
                client.try_patch(kind, key, &patch).await
            }
        }
    }

    /// Whether it is certain without a dry run that applying `object` changes nothing.
    async fn is_unchanged(&self, edit: &Edit, before: &Value, object: &Value) -> bool {
        let sent = self.as_sent(edit, object);
        if edit.is(group::CORE, &Cluster::KIND.name, &edit.key) && sent["spec"]["topology"].is_object() {
            // The apply may drop variables that were defaulted, and the webhook then sets them again.
            let Ok((converted, stored)) = at_version_of(&Cluster::KIND, sent)
                .and_then(|sent| Ok((sent, at_version_of(&Cluster::KIND, before.clone())?)))
            else {
                return false;
            };
            let Ok(admitted) = admission::admit(self.view, converted, Some(&stored)).await else {
                return false;
            };
            return diff::between(&stored, &admitted).is_empty();
        }
        diff::between(before, &sent).is_empty()
    }

    /// The object as the API server will pass it to the webhooks.
    fn as_sent(&self, edit: &Edit, object: &Value) -> Value {
        let stored = edit.before.clone().unwrap_or_else(|| json!({"metadata": {"uid": "new"}}));
        self.method.result(&edit.kind, stored, object)
    }

    /// The result of applying a Cluster whose ClusterClass the files also change. The dry run was defaulted and
    /// validated against the stored class, so `spec.topology` is taken from a local run of the webhooks, and the rest
    /// from the dry run.
    async fn under_edited_class(
        &self,
        edit: &Edit,
        dry_run_result: Result<Value, ApiError>,
        sent: Value,
        stored: Option<&Value>,
    ) -> Result<Value> {
        let dry_run_result = match dry_run_result {
            Err(error) if admission::is_denial(&error) => None,
            other => Some(at_version_of(&Cluster::KIND, other?)?),
        };
        ensure!(
            edit.kind == Cluster::KIND || matches!(self.method, ApplyMethod::ClientSide) || stored.is_none(),
            "its class changes too, so give it as {}",
            Cluster::KIND.api_version()
        );
        let mut admitted = admission::admit(self.view, sent, stored).await?;
        let Some(mut after) = dry_run_result else { return Ok(admitted) };
        after["spec"]["topology"] = admitted["spec"]["topology"].take();
        Ok(after)
    }

    /// Overlays the edit on the cache. The controllers read Capstan's kinds at their current API version, so an object
    /// in an older version is also overlaid in converted form.
    async fn put_in_cache(&self, provider: ProviderKind, edit: &Edit) -> Result<()> {
        let is_current = |kind: &Kind| edit.is(&kind.group, &kind.name, &edit.key) && *kind != edit.kind;
        if let Some(kind) = conversion::kinds().into_iter().find(is_current) {
            let current = ProviderKind { kind: kind.clone(), contract: Contract::V1Beta2 };
            self.view.external_of_kind::<()>(current, edit.key.clone()).await;
            self.cache.overlay(&kind, &at_version_of(&kind, edit.after.clone())?)?;
        }
        self.view.external_of_kind::<()>(provider, edit.key.clone()).await;
        Ok(self.cache.overlay(&edit.kind, &edit.after)?)
    }
}

/// Converts an object to the API version of `kind`. That must be a current version: its references name no provider API
/// version, so the conversion needs no lookup.
fn at_version_of(kind: &Kind, object: Value) -> Result<Value> {
    conversion::convert(object, &kind.api_version(), &|_, _| String::new()).map_err(anyhow::Error::msg)
}

/// Whether earlier objects in the files change or create the Cluster's ClusterClass.
fn has_edited_class(key: &Key, cluster: &Value, earlier: &[Edit]) -> bool {
    let reference = &cluster["spec"]["topology"]["classRef"];
    let namespace = reference["namespace"].as_str().unwrap_or(&key.namespace);
    let class = Key::new(namespace, reference["name"].as_str().unwrap_or_default());
    earlier
        .iter()
        .any(|edit| edit.is(group::CORE, &ClusterClass::KIND.name, &class) && edit.change().is_some())
}
