//! The small object that describes a snapshot, and holds the keys to it in encrypted form.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::cipher::{AES_256, EncryptingKey, EncryptionContext, UnboundCipherKey};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use capstan_api::{MetaExt, Time};
use data_encoding::{BASE64, HEXLOWER};
use k8s_openapi::api::core::v1::Secret;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Failure, Reason, entry};

const FORMAT: u32 = 1;
const KEY_ENTRY: &str = "key";
/// The key is not stretched as a password would be, so it must be long and random.
const MIN_KEY_CHARACTERS: usize = 32;
const DERIVATION_INFO: &[u8] = b"capstan etcd snapshot";
const AES_BLOCK_BYTES: u64 = 16;

/// The user's keys. The first encrypts, and any of them may decrypt.
#[derive(Clone)]
pub struct EncryptionKeys(Vec<String>);

/// What anyone who can read the bucket can see. `capstan etcd snapshots -o json` prints it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Details {
    pub name: String,
    /// As NAMESPACE/NAME.
    pub cluster: String,
    #[serde(rename = "clusterID")]
    pub cluster_id: String,
    /// The cluster's, as HOST:PORT.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    pub taken_at: Time,
    pub kubernetes_version: String,
    pub etcd_version: String,
    pub revision: i64,
    /// Of the file that etcd restores.
    pub size: u64,
    /// Whether etcd had the alarm NOSPACE.
    #[serde(default, rename = "noSpaceAlarm", skip_serializing_if = "std::ops::Not::not")]
    pub is_full: bool,
    pub stored_size: u64,
    pub stored_sha256: String,
}

pub struct Manifest {
    pub details: Details,
    pub(crate) private: Private,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Private {
    pub data_key: DataKey,
    pub secrets: Vec<Secret>,
}

/// Each snapshot has a key of its own, so that a host can be given one snapshot without the user's key. It is in hex.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DataKey(String);

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    /// These very bytes are authenticated with `sealed`.
    details: Box<RawValue>,
    salt: String,
    sealed: String,
}

impl EncryptionKeys {
    pub fn read(secret: &Secret) -> Result<Self, Failure> {
        let Some(current) = entry(secret, KEY_ENTRY).filter(|key| key.len() >= MIN_KEY_CHARACTERS) else {
            let message = format!(
                "Secret {} needs an entry {KEY_ENTRY:?} of at least {MIN_KEY_CHARACTERS} random characters: make one with \
                 `openssl rand -base64 32`",
                secret.metadata.name()
            );
            return Err(Failure::new(Reason::InvalidPolicy, message));
        };
        let others = secret
            .data
            .iter()
            .flatten()
            .filter_map(|(name, _)| entry(secret, name).filter(|_| name != KEY_ENTRY));
        Ok(Self([current].into_iter().chain(others).collect()))
    }
}

/// The salt is new for each manifest, so the derived key is used once, and needs no nonce.
fn derive(key: &str, salt: &[u8]) -> Result<(LessSafeKey, Nonce), Unspecified> {
    let secret = Salt::new(HKDF_SHA256, salt).extract(key.as_bytes());
    let derived = UnboundKey::from(secret.expand(&[DERIVATION_INFO], &AES_256_GCM)?);
    Ok((LessSafeKey::new(derived), Nonce::assume_unique_for_key([0; 12])))
}

impl Manifest {
    /// The cluster's CAs and its ServiceAccount key, without which the snapshot's data is of little use.
    pub fn secrets(&self) -> &[Secret] {
        &self.private.secrets
    }

    /// The key to this snapshot's data alone, in hex.
    pub fn data_key(&self) -> &str {
        &self.private.data_key.0
    }

    pub(crate) fn seal(&self, keys: &EncryptionKeys) -> anyhow::Result<Vec<u8>> {
        let (details, salt) = (serde_json::value::to_raw_value(&self.details)?, rand::random::<[u8; 32]>());
        let (key, nonce) = derive(&keys.0[0], &salt)?;
        let mut sealed = serde_json::to_vec(&self.private)?;
        key.seal_in_place_append_tag(nonce, Aad::from(details.get()), &mut sealed)?;
        let stored =
            Stored { format: FORMAT, details, salt: BASE64.encode(&salt), sealed: BASE64.encode(&sealed) };
        Ok(serde_json::to_vec(&stored)?)
    }

    /// An error is the end of a sentence about the snapshot.
    pub(crate) fn open(bytes: &[u8], keys: &EncryptionKeys) -> Result<Self, &'static str> {
        const DAMAGED: &str = "has a damaged manifest";
        let stored: Stored = serde_json::from_slice(bytes).map_err(|_| DAMAGED)?;
        if stored.format != FORMAT {
            return Err("is in a format that only a later Capstan reads");
        }
        let decode = |text: &str| BASE64.decode(text.as_bytes()).map_err(|_| DAMAGED);
        let (salt, sealed) = (decode(&stored.salt)?, decode(&stored.sealed)?);
        let opened = keys.0.iter().find_map(|key| {
            let ((key, nonce), mut buffer) = (derive(key, &salt).ok()?, sealed.clone());
            Some(key.open_in_place(nonce, Aad::from(stored.details.get()), &mut buffer).ok()?.to_vec())
        });
        let opened = opened.ok_or("was encrypted with another key, or its manifest has been changed")?;
        Ok(Self {
            details: serde_json::from_str(stored.details.get()).map_err(|_| DAMAGED)?,
            private: serde_json::from_slice(&opened).map_err(|_| DAMAGED)?,
        })
    }
}

impl DataKey {
    pub(crate) fn generate() -> Self {
        Self(HEXLOWER.encode(&rand::random::<[u8; 32]>()))
    }

    /// Encrypts or decrypts the bytes at `offset` of the data, which must be a multiple of 16.
    ///
    /// The mode is CTR, because `openssl enc` on a host has no authenticated one. The manifest's hash authenticates it.
    pub(crate) fn apply(&self, offset: u64, bytes: &mut [u8]) -> anyhow::Result<()> {
        let key = EncryptingKey::ctr(UnboundCipherKey::new(&AES_256, &HEXLOWER.decode(self.0.as_bytes())?)?)?;
        let counter = u128::from(offset / AES_BLOCK_BYTES).to_be_bytes();
        key.less_safe_encrypt(bytes, EncryptionContext::Iv128(counter.into()))?;
        Ok(())
    }
}
