//! The Secret that contains the bootstrap data. It is named after its KubeadmConfig.

use capstan_api::bootstrap::Format;
use capstan_api::names::{label, secret};
use capstan_api::{MetaExt, ObjectMeta, Owner, Resource, update_owner_versions};
use capstan_runtime::{Wait, WaitingFor, Write};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;

use super::error::BootstrapDataError;
use super::observed::Observed;
use crate::shared::metadata;

const FORMAT: &str = "format";

/// The write that stores the data, or `None` if it is stored already. This replaces earlier bootstrap data, but never
/// another Secret that happens to have the same name.
pub fn store(observed: &Observed, text: &str, format: &Format) -> Result<Option<Write>, BootstrapDataError> {
    let Observed { config, cluster, .. } = observed;
    let entries = [(secret::VALUE, text), (FORMAT, format.as_str())];
    let data = Some(entries.map(|(key, value)| (key.to_owned(), ByteString(value.into()))).into());
    let Some(live) = stored(observed) else {
        let metadata = metadata::in_cluster(cluster, config.metadata.name(), &owner(observed));
        let type_ = Some(secret::TYPE.to_owned());
        return Ok(Some(Write::create(&Secret { metadata, type_, data, ..Default::default() })));
    };
    let is_bootstrap_data = live.type_.as_deref() == Some(secret::TYPE)
        && live.data.as_ref().is_some_and(|entries| entries.contains_key(FORMAT));
    match adopted(observed, &live.metadata).filter(|_| is_bootstrap_data) {
        Some(metadata) => Ok(Write::edit(live, &Secret { metadata, data, ..live.clone() })),
        None => {
            let name = config.metadata.name();
            let message = format!("Secret {name} exists and is not this KubeadmConfig's; rename one of them");
            Err(BootstrapDataError::Waiting(Wait::new(WaitingFor::Secret, message)))
        }
    }
}

/// Repairs the Secret's owner reference. A restore drops the reference or leaves it with the old UID, and an upgrade
/// leaves it with an old API version.
pub fn adopt(observed: &Observed) -> Option<Write> {
    let live = observed.data_metadata.as_ref()?;
    Write::edit_metadata(&Secret::KIND, live, &adopted(observed, live)?)
}

pub fn contains(observed: &Observed, text: &str) -> bool {
    let value = stored(observed).and_then(|live| live.data.as_ref()?.get(secret::VALUE));
    value.is_some_and(|value| String::from_utf8_lossy(&value.0).contains(text))
}

fn stored(observed: &Observed) -> Option<&Secret> {
    observed.sources.secrets.get(observed.config.metadata.name()).map(AsRef::as_ref)
}

fn owner(observed: &Observed) -> Owner {
    Owner::of(&*observed.config).controlling()
}

/// The Secret's metadata with this KubeadmConfig as its controlling owner. `None` if the Secret belongs to something
/// else.
fn adopted(observed: &Observed, live: &ObjectMeta) -> Option<ObjectMeta> {
    let (owner, mut desired) = (owner(observed), live.clone());
    match live.controller() {
        Some(controller) if controller.uid == observed.config.metadata.uid() => {
            update_owner_versions(&mut desired);
        }
        Some(controller) if owner.is_named_by(controller) => owner.add_to(&mut desired),
        None if live.label(label::CLUSTER_NAME) == Some(observed.cluster.metadata.name()) => {
            owner.add_to(&mut desired);
        }
        _ => return None,
    }
    Some(desired)
}
