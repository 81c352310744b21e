//! What some rules must know about other objects. It is read before they run, so that they stay pure.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::api::cluster_class::ClusterClassSpec;
use crate::api::{Key, ObjectRef};

/// Most requests need nothing.
#[derive(Debug, Default, PartialEq)]
pub struct Needs {
    pub classes: Vec<Key>,
    /// A class whose Clusters matter.
    pub users_of: Option<Key>,
    /// With its namespace.
    pub control_plane: Option<(String, ObjectRef)>,
    /// An IPAddressClaim.
    pub claim: Option<Key>,
}

#[derive(Default)]
pub struct Facts {
    pub classes: BTreeMap<Key, Class>,
    pub users: Vec<User>,
    pub control_plane: Option<Value>,
    pub claim: Option<Value>,
}

pub enum Class {
    Found(Box<ClusterClassSpec>),
    Missing,
    /// In a namespace that the manager does not watch.
    OutOfSight,
    Undecodable,
}

/// A Cluster that is built from a class.
pub struct User {
    pub key: Key,
    pub topology: Value,
}

impl Facts {
    /// The error completes a sentence about the class.
    pub(super) fn class(&self, key: &Key) -> Result<&ClusterClassSpec, &'static str> {
        match self.classes.get(key) {
            Some(Class::Found(spec)) => Ok(spec),
            Some(Class::Missing) | None => Err("does not exist"),
            Some(Class::OutOfSight) => Err("is outside the namespace that the manager watches"),
            Some(Class::Undecodable) => Err("cannot be read"),
        }
    }
}

impl Class {
    pub fn read(json: &str) -> Self {
        #[derive(Deserialize)]
        struct SpecOnly {
            spec: Box<ClusterClassSpec>,
        }
        serde_json::from_str(json).map_or(Self::Undecodable, |SpecOnly { spec }| Self::Found(spec))
    }
}

impl User {
    pub fn class(&self) -> Option<Key> {
        class_key(&self.key.namespace, &self.topology)
    }
}

/// A name that the schema is yet to refuse must not reach a URL.
pub(super) fn class_key(namespace: &str, topology: &Value) -> Option<Key> {
    let reference = &topology["classRef"];
    let key = Key::new(reference["namespace"].as_str().unwrap_or(namespace), reference["name"].as_str()?);
    let is_name = super::metadata::is_dns_subdomain;
    (is_name(&key.name) && is_name(&key.namespace)).then_some(key)
}
