//! Providers' CRDs, set up for the templates that use them.
//!
//! No provider's conversion webhook runs here, so an object keeps its fields only at the version that is stored. That
//! version is therefore the one in which a template is written, and the only one that the contract labels name.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::names::label;
use serde_json::Value;

use super::{corpus_crd, files_below, text};
use crate::support::{eventually, management};

/// By kind.
#[derive(Clone, Default)]
pub struct Definitions(BTreeMap<String, Value>);

impl Definitions {
    pub fn of_corpus() -> Self {
        let crds = files_below("provider-crds").into_iter().map(|file| corpus_crd(&file));
        Self(crds.map(|crd| (text(&crd["spec"]["names"]["kind"]).to_owned(), crd)).collect())
    }

    /// Those of the objects, and of what is made from them.
    pub fn needed_by(&self, objects: &[Value]) -> Self {
        let needed = self.0.iter().filter_map(|(kind, crd)| {
            let is_user = |object: &&Value| text(&object["kind"]).strip_suffix("Template") == Some(kind);
            let user = objects.iter().find(|object| object["kind"] == *kind || is_user(object))?;
            Some((kind.clone(), stored_at(crd.clone(), text(&user["apiVersion"]).split_once('/').unwrap().1)))
        });
        Self(needed.collect())
    }

    /// Does nothing, and returns false, if the two need one kind at different versions.
    pub fn merge(&mut self, other: &Self) -> bool {
        let agree = other.0.iter().all(|(kind, crd)| self.0.get(kind).is_none_or(|own| own == crd));
        if agree {
            self.0.extend(other.0.clone());
        }
        agree
    }

    /// Waits until the API server stores each kind at its new version.
    pub fn install(&self) {
        management().install(&Vec::from_iter(self.0.values().cloned()));
        for kind in self.0.keys() {
            let api_version = self.api_version(kind);
            let sum = digest(&SHA256, format!("{api_version}/{kind}").as_bytes());
            let hash = BASE64_STANDARD.encode(&sum.as_ref()[..8]);
            eventually(|| {
                let served = management().get(&format!("/apis/{api_version}")).unwrap_or_default();
                let mut resources = served["resources"].as_array().into_iter().flatten();
                let is_stored = resources.any(|resource| resource["storageVersionHash"] == hash);
                is_stored.then_some(()).ok_or_else(|| format!("{kind} to be stored at {api_version}"))
            });
        }
    }

    pub fn has(&self, kind: &str) -> bool {
        self.0.contains_key(kind)
    }

    pub fn api_version(&self, kind: &str) -> String {
        let spec = &self.0[kind]["spec"];
        let stored = spec["versions"].as_array().unwrap().iter().find(|version| version["storage"] == true);
        format!("{}/{}", text(&spec["group"]), text(&stored.unwrap()["name"]))
    }

    /// Whether the kind follows contract v1beta1.
    pub fn is_old(&self, kind: &str) -> bool {
        self.0[kind]["metadata"]["labels"][label::CONTRACT_V1BETA2].is_null()
    }
}

/// A definition that already stores the version stays as it is.
fn stored_at(mut crd: Value, version: &str) -> Value {
    let versions = crd["spec"]["versions"].as_array_mut().unwrap();
    if versions.iter().any(|served| served["storage"] == true && served["name"] != version) {
        versions.iter_mut().for_each(|served| served["storage"] = (served["name"] == version).into());
        let labels = crd["metadata"]["labels"].as_object_mut().unwrap();
        labels.retain(|name, versions| !name.contains("/v1") || text(versions).ends_with(version));
    }
    crd
}
