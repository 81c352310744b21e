//! Has the API server try each object of the files, and puts the results into the cache.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::diff::{self, LAST_APPLIED};
use super::input::Document;
use super::report::{Action, Change};
use crate::api::cluster_class::ClusterClassSpec;
use crate::api::names::group;
use crate::api::topology::Topology;
use crate::api::{
    Cluster, ClusterClass, ControlPlane, Key, Kind, KubeadmControlPlane, MachineDeployment,
    MachineHealthCheck, MachinePool, MachineSet, Resource,
};
use crate::controllers::provided;
use crate::runtime::{Cache, View, dry_run};
use crate::topology::variables;

pub(super) enum Method {
    ClientSide,
    ServerSide(String),
}

pub(super) struct Edit {
    pub kind: Kind,
    pub key: Key,
    pub before: Option<Value>,
    pub after: Value,
}

impl Edit {
    pub(super) fn change(&self) -> Option<Change> {
        match &self.before {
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
    pub method: Method,
    /// Of objects that name none.
    pub namespace: &'a str,
    /// The one that was given with `-n`.
    pub demanded: Option<String>,
    /// The only one that can be read, or empty.
    pub scope: &'a str,
}

impl Editor<'_> {
    pub(super) async fn suppose(
        &self,
        documents: Vec<Document>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Edit>> {
        self.open_typed_kinds().await?;
        let mut edits: Vec<Edit> = Vec::new();
        for Document { source, object } in documents {
            let text = |pointer: &str| {
                object.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned()
            };
            let title = format!("{} {}", text("/kind"), text("/metadata/name"));
            let edit =
                self.try_out(object, &edits, warnings).await.with_context(|| format!("{source}: {title}"))?;
            match edit {
                Some(edit) => edits.push(edit),
                None => warnings.push(format!("{title} is not previewed: no CRD defines it in a namespace")),
            }
        }
        Ok(edits)
    }

    /// A kind that is first read by its Rust type is then held once, for all readers.
    async fn open_typed_kinds(&self) -> Result<()> {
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
            // The chart can leave these out.
            view.sync::<ControlPlane>(),
            view.sync::<KubeadmControlPlane>(),
        );
        Ok(all.map(drop)?)
    }

    async fn try_out(
        &self,
        mut object: Value,
        earlier: &[Edit],
        warnings: &mut Vec<String>,
    ) -> Result<Option<Edit>> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let api_version = text(&object["apiVersion"]);
        let provider = match provided::kind_at(self.view, &api_version, &text(&object["kind"])).await? {
            Ok(provider) => provider,
            Err(unusable) if api_version.contains(group::CORE) => bail!("{}", unusable.message),
            Err(_) => return Ok(None),
        };
        let own = object["metadata"]["namespace"].as_str().filter(|own| !own.is_empty());
        let key = Key::new(own.unwrap_or(self.namespace), text(&object["metadata"]["name"]));
        let only = self.demanded.as_deref().or(Some(self.scope).filter(|scope| !scope.is_empty()));
        ensure!(
            only.is_none_or(|only| only == key.namespace),
            "it is in namespace {0}: pass -n {0}",
            key.namespace
        );
        let kind = provider.kind.clone();
        ensure!(!earlier.iter().any(|edit| edit.is(&kind.group, &kind.name, &key)), "it is given twice");
        object["metadata"]["namespace"] = key.namespace.as_str().into();

        let server = self.view.server();
        let before: Option<Value> =
            server.get(&kind, &key).await?.as_deref().map(serde_json::from_str).transpose()?;
        if let (Method::ClientSide, Some(before)) = (&self.method, &before) {
            let last = before["metadata"]["annotations"][LAST_APPLIED].as_str().unwrap_or_default();
            let mut last: Value = serde_json::from_str(last).unwrap_or_default();
            // kubectl always sends annotations, since it has one of its own.
            if object["metadata"]["annotations"].is_null() {
                object["metadata"]["annotations"] = serde_json::json!({});
            }
            last.as_object_mut().map(|fields| fields.remove("status"));
            diff::mark_removals(&last, &mut object);
        }
        let tried = match (&self.method, &before) {
            (Method::ServerSide(manager), _) => dry_run(server, manager, &kind, &key, object.clone()).await,
            (Method::ClientSide, Some(_)) => server.try_patch(&kind, &key, &object).await,
            (Method::ClientSide, None) => server.try_create(&kind, &key, &object).await,
        };
        let new_class = edited_class(&key, &object, earlier).filter(|_| kind == Cluster::KIND);
        let merged = || {
            let mut merged =
                before.clone().unwrap_or_else(|| serde_json::json!({"metadata": {"uid": "new"}}));
            json_patch::merge(&mut merged, &object);
            merged
        };
        let mut after = match tried {
            Err(error) if new_class.is_some() && error.to_string().contains("denied the request") => {
                warnings.push(format!("Cluster {key} is refused until its class is applied, and is previewed as if it passed then"));
                merged()
            }
            other => other?,
        };
        // A list of variables that is sent whole loses its stored defaults, and gets those of the class in the files.
        let is_sent_whole = matches!(self.method, Method::ClientSide) || before.is_none();
        if let Some(class) = new_class.filter(|_| is_sent_whole) {
            after["spec"]["topology"] = defaulted_by(&class.after, &merged(), &after)?;
        }
        self.view.referent_of::<()>(provider, key.clone()).await;
        self.cache.suppose(&kind, &after)?;
        Ok(Some(Edit { kind, key, before, after }))
    }
}

/// The topology of the Cluster as it was `sent`, with the defaults of `class` and the version that was `admitted`.
fn defaulted_by(class: &Value, sent: &Value, admitted: &Value) -> Result<Value> {
    let mut given = Topology::deserialize(&sent["spec"]["topology"])?;
    given.version = Topology::deserialize(&admitted["spec"]["topology"])?.version;
    let class = ClusterClassSpec::deserialize(&class["spec"])?;
    Ok(serde_json::json!(variables::with_defaults(&class, &given)))
}

/// The webhooks see the class as it is stored, not as the files have it.
fn edited_class<'a>(key: &Key, cluster: &Value, earlier: &'a [Edit]) -> Option<&'a Edit> {
    let reference = &cluster["spec"]["topology"]["classRef"];
    let namespace = reference["namespace"].as_str().unwrap_or(&key.namespace);
    let class = Key::new(namespace, reference["name"].as_str()?);
    earlier
        .iter()
        .find(|edit| edit.is(group::CORE, &ClusterClass::KIND.name, &class) && edit.change().is_some())
}
