//! What some rules must know about other objects. It is read before they run, so that they stay pure.

use std::collections::BTreeMap;

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::names::annotation;
use capstan_api::{
    ControlPlaneTemplate, Key, Kind, KubeadmControlPlaneTemplate, MetaExt, ObjectMeta, ObjectRef, Resource,
};
use serde::Deserialize;
use serde_json::Value;

/// Most requests need nothing.
#[derive(Debug, Default, PartialEq)]
pub struct Needs {
    pub classes: Vec<Key>,
    /// A class whose Clusters matter.
    pub users_of: Option<Key>,
    /// With its namespace.
    pub control_plane: Option<(String, ObjectRef)>,
    /// A class whose control plane's template matters, if that is of one of Capstan's kinds.
    pub control_plane_template_of: Option<Key>,
    /// An IPAddressClaim.
    pub claim: Option<Key>,
}

#[derive(Default)]
pub struct Facts {
    pub classes: BTreeMap<Key, Class>,
    pub users: Vec<User>,
    pub control_plane: Option<Value>,
    pub control_plane_template: Option<Value>,
    pub claim: Option<Value>,
}

pub enum Class {
    Found(Box<ClusterClassSpec>),
    /// It has the paused annotation.
    Paused(Box<ClusterClassSpec>),
    Missing,
    /// In a namespace that the manager does not watch.
    OutOfSight,
    Undecodable,
}

/// A Cluster that is built from a class.
pub struct User {
    pub key: Key,
    /// As JSON text, which is a tenth of the size. A class may have thousands of Clusters.
    pub topology: String,
}

impl Facts {
    /// The error completes a sentence about the class.
    pub(super) fn class(&self, key: &Key) -> Result<&ClusterClassSpec, &'static str> {
        match self.classes.get(key) {
            Some(Class::Found(spec) | Class::Paused(spec)) => Ok(spec),
            Some(Class::Missing) | None => Err("does not exist"),
            Some(Class::OutOfSight) => Err("is outside the namespace that the manager watches"),
            Some(Class::Undecodable) => Err("cannot be read"),
        }
    }
}

impl Class {
    pub fn read(json: &str) -> Self {
        #[derive(Deserialize)]
        struct WithoutStatus {
            #[serde(default)]
            metadata: ObjectMeta,
            spec: Box<ClusterClassSpec>,
        }
        match serde_json::from_str::<WithoutStatus>(json) {
            Ok(class) if class.metadata.annotation(annotation::PAUSED).is_some() => Self::Paused(class.spec),
            Ok(class) => Self::Found(class.spec),
            Err(_) => Self::Undecodable,
        }
    }

    /// The kind and name of its control plane's template, if that is of one of Capstan's kinds.
    pub fn own_control_plane_template(&self) -> Option<(Kind, &str)> {
        let (Self::Found(spec) | Self::Paused(spec)) = self else { return None };
        let reference = &spec.control_plane.template_ref;
        let kind = [ControlPlaneTemplate::KIND, KubeadmControlPlaneTemplate::KIND]
            .into_iter()
            .find(|kind| kind.group == reference.group() && kind.name == reference.kind)?;
        Some((kind, &reference.name))
    }
}

/// A name that the schema is yet to refuse must not reach a URL.
pub fn class_key(namespace: &str, topology: &Value) -> Option<Key> {
    let reference = &topology["classRef"];
    let key = Key::new(reference["namespace"].as_str().unwrap_or(namespace), reference["name"].as_str()?);
    let is_name = super::metadata::is_dns_subdomain;
    (is_name(&key.name) && is_name(&key.namespace)).then_some(key)
}
