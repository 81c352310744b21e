//! What every Kubernetes object has: a kind, a key and metadata.

use std::any::TypeId;
use std::borrow::Cow;
use std::fmt;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube_core::NamespaceResourceScope;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::caching::Caching;
use crate::{ObjectMeta, OwnerReference};

/// A kind at one API version, with what it takes to build its URLs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    pub group: Cow<'static, str>,
    pub version: Cow<'static, str>,
    pub name: Cow<'static, str>,
    pub plural: Cow<'static, str>,
}

impl Kind {
    pub const fn new(
        group: &'static str,
        version: &'static str,
        name: &'static str,
        plural: &'static str,
    ) -> Self {
        Self {
            group: Cow::Borrowed(group),
            version: Cow::Borrowed(version),
            name: Cow::Borrowed(name),
            plural: Cow::Borrowed(plural),
        }
    }

    pub fn api_version(&self) -> String {
        if self.group.is_empty() {
            self.version.to_string()
        } else {
            format!("{}/{}", self.group, self.version)
        }
    }

    /// Whether `reference` points at this kind, in any API version.
    pub fn is_kind_of(&self, reference: &OwnerReference) -> bool {
        reference.kind == self.name && group_of(reference) == self.group
    }
}

/// Whether two references name one owner. The API version and the UID are ignored, as they may differ after a restore.
pub fn is_same_owner(one: &OwnerReference, other: &OwnerReference) -> bool {
    one.kind == other.kind && one.name == other.name && group_of(one) == group_of(other)
}

fn group_of(reference: &OwnerReference) -> &str {
    reference.api_version.split_once('/').map_or("", |(group, _)| group)
}

/// Namespace and name. The namespace of a cluster-scoped object is empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn cluster_scoped(name: impl Into<String>) -> Self {
        Self::new("", name)
    }

    /// The key of another object in the same namespace.
    pub fn sibling(&self, name: impl Into<String>) -> Self {
        Self::new(self.namespace.clone(), name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() {
            f.write_str(&self.name)
        } else {
            write!(f, "{}/{}", self.namespace, self.name)
        }
    }
}

/// A kind that has a Rust type. It adds to kube's `Resource` what the cache and the writer need.
pub trait Resource:
    kube_core::Resource<DynamicType = (), Scope: 'static>
    + Clone
    + fmt::Debug
    + PartialEq
    + Serialize
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
    const KIND: Kind;
    const CACHING: Caching = Caching::WHOLE;

    fn is_namespaced() -> bool {
        TypeId::of::<Self::Scope>() == TypeId::of::<NamespaceResourceScope>()
    }
}

/// Implements [`Resource`] and kube's `Resource` for a struct that has a `metadata` field.
///
/// The scope is `NamespaceResourceScope` and the caching is [`Caching::WHOLE`], unless they are given.
#[macro_export]
macro_rules! resource {
    ($type:ident, $group:expr, $version:expr, $plural:expr $(, caching = $caching:expr)?) => {
        $crate::resource!($type, $group, $version, $plural, scope = NamespaceResourceScope $(, caching = $caching)?);
    };
    ($type:ident, $group:expr, $version:expr, $plural:expr, scope = $scope:ident $(, caching = $caching:expr)?) => {
        impl $crate::Resource for $type {
            const KIND: $crate::Kind = $crate::Kind::new($group, $version, stringify!($type), $plural);
            $(const CACHING: $crate::caching::Caching = $caching;)?
        }

        impl $crate::kube_core::Resource for $type {
            type DynamicType = ();
            type Scope = $crate::kube_core::$scope;

            fn kind(_: &()) -> std::borrow::Cow<'_, str> {
                stringify!($type).into()
            }

            fn group(_: &()) -> std::borrow::Cow<'_, str> {
                $group.into()
            }

            fn version(_: &()) -> std::borrow::Cow<'_, str> {
                $version.into()
            }

            fn plural(_: &()) -> std::borrow::Cow<'_, str> {
                $plural.into()
            }

            fn meta(&self) -> &$crate::ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut $crate::ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

impl Resource for Secret {
    const KIND: Kind = Kind::new("", "v1", "Secret", "secrets");
}

impl Resource for ConfigMap {
    const KIND: Kind = Kind::new("", "v1", "ConfigMap", "configmaps");
}

impl Resource for Lease {
    const KIND: Kind = Kind::new("coordination.k8s.io", "v1", "Lease", "leases");
}

/// Reads and edits metadata without unwrapping its optional fields.
pub trait MetaExt {
    fn name(&self) -> &str;
    fn key(&self) -> Key;
    fn uid(&self) -> &str;
    fn is_deleting(&self) -> bool;
    fn label(&self, key: &str) -> Option<&str>;
    fn annotation(&self, key: &str) -> Option<&str>;
    fn has_finalizer(&self, finalizer: &str) -> bool;
    fn owners(&self) -> &[OwnerReference];
    /// The one owner that controls the object.
    fn controller(&self) -> Option<&OwnerReference>;
    /// The first owner of the given kind.
    fn owner_of_kind(&self, kind: &Kind) -> Option<&OwnerReference>;
    fn set_label(&mut self, key: &str, value: &str);
    fn set_annotation(&mut self, key: &str, value: &str);
    fn remove_annotation(&mut self, key: &str);
    fn add_finalizer(&mut self, finalizer: &str);
    fn remove_finalizer(&mut self, finalizer: &str);
}

impl MetaExt for ObjectMeta {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn key(&self) -> Key {
        Key::new(self.namespace.clone().unwrap_or_default(), self.name())
    }

    fn uid(&self) -> &str {
        self.uid.as_deref().unwrap_or_default()
    }

    fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.labels.as_ref()?.get(key).map(String::as_str)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().flatten().any(|existing| existing == finalizer)
    }

    fn owners(&self) -> &[OwnerReference] {
        self.owner_references.as_deref().unwrap_or_default()
    }

    fn controller(&self) -> Option<&OwnerReference> {
        self.owners().iter().find(|owner| owner.controller == Some(true))
    }

    fn owner_of_kind(&self, kind: &Kind) -> Option<&OwnerReference> {
        self.owners().iter().find(|owner| kind.is_kind_of(owner))
    }

    fn set_label(&mut self, key: &str, value: &str) {
        self.labels.get_or_insert_default().insert(key.to_owned(), value.to_owned());
    }

    fn set_annotation(&mut self, key: &str, value: &str) {
        self.annotations.get_or_insert_default().insert(key.to_owned(), value.to_owned());
    }

    fn remove_annotation(&mut self, key: &str) {
        if let Some(annotations) = &mut self.annotations {
            annotations.remove(key);
        }
    }

    fn add_finalizer(&mut self, finalizer: &str) {
        if !self.has_finalizer(finalizer) {
            self.finalizers.get_or_insert_default().push(finalizer.to_owned());
        }
    }

    fn remove_finalizer(&mut self, finalizer: &str) {
        if let Some(finalizers) = &mut self.finalizers {
            finalizers.retain(|existing| existing != finalizer);
        }
    }
}
