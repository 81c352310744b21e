//! The Secret that holds the bootstrap data. It is named after its KubeadmConfig.

use capstan_api::bootstrap::Format;
use capstan_api::names::{label, secret};
use capstan_api::{Cluster, Key, MetaExt, ObjectMeta, Owner, Resource, update_owner_versions};
use capstan_runtime::{Wait, WaitingFor, Write};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;

use super::plan::{Obstacle, Snapshot};
use super::token::Token;

const FORMAT: &str = "format";

pub fn metadata(key: Key, cluster: &Cluster, owner: &Owner) -> ObjectMeta {
    let mut metadata =
        ObjectMeta { namespace: Some(key.namespace), name: Some(key.name), ..Default::default() };
    metadata.set_label(label::CLUSTER_NAME, cluster.metadata.name());
    owner.add_to(&mut metadata);
    metadata
}

/// Replaces earlier bootstrap data, but never a Secret that only happens to have the name.
pub fn store(snapshot: &Snapshot, text: &str, format: &Format) -> Result<Option<Write>, Obstacle> {
    let Snapshot { config, cluster, .. } = snapshot;
    let entries = [(secret::VALUE, text), (FORMAT, format.as_str())];
    let data = Some(entries.map(|(key, value)| (key.to_owned(), ByteString(value.into()))).into());
    let Some(live) = stored(snapshot) else {
        let metadata = metadata(config.metadata.key(), cluster, &owner(snapshot));
        let type_ = Some(secret::TYPE.to_owned());
        return Ok(Some(Write::create(&Secret { metadata, type_, data, ..Default::default() })));
    };
    let is_bootstrap_data = live.type_.as_deref() == Some(secret::TYPE)
        && live.data.as_ref().is_some_and(|entries| entries.contains_key(FORMAT));
    match adopted(snapshot, &live.metadata).filter(|_| is_bootstrap_data) {
        Some(metadata) => Ok(Write::edit(live, &Secret { metadata, data, ..live.clone() })),
        None => {
            let name = config.metadata.name();
            let message = format!("Secret {name} exists and is not this KubeadmConfig's; rename one of them");
            Err(Obstacle::Held(Wait::new(WaitingFor::Secret, message)))
        }
    }
}

/// Repairs the owner, which a restore drops or leaves with the old UID, and an upgrade with an old version.
pub fn adopt(snapshot: &Snapshot) -> Option<Write> {
    let live = snapshot.data_metadata.as_ref()?;
    Write::edit_metadata(&Secret::KIND, live, &adopted(snapshot, live)?)
}

pub fn holds(snapshot: &Snapshot, token: &Token) -> bool {
    let value = stored(snapshot).and_then(|live| live.data.as_ref()?.get(secret::VALUE));
    value.is_some_and(|value| String::from_utf8_lossy(&value.0).contains(&token.text().0))
}

fn stored(snapshot: &Snapshot) -> Option<&Secret> {
    snapshot.sources.secrets.get(snapshot.config.metadata.name()).map(AsRef::as_ref)
}

fn owner(snapshot: &Snapshot) -> Owner {
    Owner::of(&*snapshot.config).controlling()
}

/// `None` if the Secret is someone else's.
fn adopted(snapshot: &Snapshot, live: &ObjectMeta) -> Option<ObjectMeta> {
    let (owner, mut wanted) = (owner(snapshot), live.clone());
    match live.controller() {
        Some(controller) if controller.uid == snapshot.config.metadata.uid() => {
            update_owner_versions(&mut wanted);
        }
        Some(controller) if owner.is_named_by(controller) => owner.add_to(&mut wanted),
        None if live.label(label::CLUSTER_NAME) == Some(snapshot.cluster.metadata.name()) => {
            owner.add_to(&mut wanted);
        }
        _ => return None,
    }
    Some(wanted)
}
