//! The other objects that some rules depend on. The caller reads them before the rules run, so that the rules do no
//! I/O.

use std::collections::BTreeMap;

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::names::annotation;
use capstan_api::{
    ClusterClass, ControlPlaneTemplate, Key, Kind, KubeadmControlPlaneTemplate, MetaExt, ObjectRef, Resource,
};
use serde_json::Value;

/// The objects to read for one request. Most requests need none.
#[derive(Debug, Default, PartialEq)]
pub struct ObjectsToRead {
    pub classes: Vec<Key>,
    /// A class whose Clusters must be listed.
    pub clusters_of_class: Option<Key>,
    /// The namespace of a control plane, and the reference to it.
    pub control_plane: Option<(String, ObjectRef)>,
    /// A class whose control plane template must be read, if that template is of one of Capstan's kinds.
    pub control_plane_template_of: Option<Key>,
    /// An IPAddressClaim.
    pub claim: Option<Key>,
}

/// The objects that were read for a request's [`ObjectsToRead`]. `None` means that the object was not needed or not found.
#[derive(Default)]
pub struct RelatedObjects {
    pub classes: BTreeMap<Key, ClassLookup>,
    /// The Clusters of the class in [`ObjectsToRead::clusters_of_class`], except those that are being deleted.
    pub clusters: Vec<ClusterOfClass>,
    pub control_plane: Option<Value>,
    pub control_plane_template: Option<Value>,
    pub claim: Option<Value>,
}

/// The result of reading a ClusterClass.
pub enum ClassLookup {
    Found(Box<ClusterClassSpec>),
    /// The class exists and has the paused annotation.
    Paused(Box<ClusterClassSpec>),
    /// The class exists, and the variables that its Runtime Extensions define are not known.
    Undiscovered(Box<ClusterClassSpec>),
    Missing,
    /// The class is in a namespace that the manager does not watch.
    NotWatched,
    /// The class is too large, or does not decode.
    Undecodable,
}

/// A Cluster that is built from a class.
pub struct ClusterOfClass {
    pub key: Key,
    /// The topology without its variables. It is kept as JSON text, which takes a tenth of the memory, because a class
    /// may have thousands of Clusters.
    pub topology: String,
}

impl RelatedObjects {
    /// The error is the end of a sentence whose subject is the class.
    pub(super) fn class(&self, key: &Key) -> Result<&ClusterClassSpec, &'static str> {
        match self.classes.get(key) {
            Some(ClassLookup::Found(spec) | ClassLookup::Paused(spec) | ClassLookup::Undiscovered(spec)) => {
                Ok(spec)
            }
            Some(ClassLookup::Missing) | None => Err("does not exist"),
            Some(ClassLookup::NotWatched) => Err("is outside the namespace that the manager watches"),
            Some(ClassLookup::Undecodable) => Err("cannot be read"),
        }
    }
}

impl ClassLookup {
    /// In the result, `variables` also has those that Runtime Extensions define.
    pub fn read(json: &str) -> Self {
        let Ok(mut class) = serde_json::from_str::<ClusterClass>(json) else { return Self::Undecodable };
        if class.spec.discovers_variables() {
            match class.variable_definitions() {
                Ok(definitions) => class.spec.variables = definitions,
                Err(_) => return Self::Undiscovered(class.spec.into()),
            }
        }
        match class.metadata.annotation(annotation::PAUSED) {
            Some(_) => Self::Paused(class.spec.into()),
            None => Self::Found(class.spec.into()),
        }
    }

    /// The kind and name of the class's control plane template, if that template is of one of Capstan's kinds.
    pub fn own_control_plane_template(&self) -> Option<(Kind, &str)> {
        let (Self::Found(spec) | Self::Paused(spec) | Self::Undiscovered(spec)) = self else { return None };
        let reference = &spec.control_plane.template_ref;
        let kind = [ControlPlaneTemplate::KIND, KubeadmControlPlaneTemplate::KIND]
            .into_iter()
            .find(|kind| kind.group == reference.group() && kind.name == reference.kind)?;
        Some((kind, &reference.name))
    }
}

/// The key of the class that a topology names. `None` if the name or namespace is invalid: the API server may not have
/// checked the schema yet, and an invalid name must not reach a URL.
pub fn class_key(namespace: &str, topology: &Value) -> Option<Key> {
    let reference = &topology["classRef"];
    let key = Key::new(reference["namespace"].as_str().unwrap_or(namespace), reference["name"].as_str()?);
    let is_name = super::metadata::is_dns_subdomain;
    (is_name(&key.name) && is_name(&key.namespace)).then_some(key)
}
