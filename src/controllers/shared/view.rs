//! Reads Clusters, and providers' objects through their contract.

use std::sync::Arc;

use capstan_api::contract::{ContractFields, ExternalLookup, LookupError, ProviderKind};
use capstan_api::{Cluster, CustomResourceDefinition, Index, Key, ObjectRef};
use capstan_runtime::{DynamicObject, View, Wait};

/// What a [`View`] can read once Cluster API's kinds are known.
#[expect(async_fn_in_trait, reason = "only View implements it, so its futures are known to be Send")]
pub trait ClusterApiView {
    /// Reads a Cluster for one of its parts. Only a change to its spec, metadata, initialization, failure domains or
    /// take-over hold triggers the reader, who must not depend on the rest of its status.
    async fn cluster(&self, key: &Key) -> Result<Option<Arc<Cluster>>, Wait>;

    /// The API version and the contract that a provider's CRD offers for a kind.
    async fn provider_kind(&self, group: &str, kind: &str)
    -> Result<Result<ProviderKind, LookupError>, Wait>;

    /// The provider's object that `reference` names in `namespace`.
    async fn external<R: ContractFields>(
        &self,
        namespace: &str,
        reference: &ObjectRef,
    ) -> Result<ExternalLookup<R>, Wait>;

    /// [`Self::external`], for a reader that already knows the kind.
    async fn external_of_kind<R: ContractFields>(
        &self,
        provider: ProviderKind,
        key: Key,
    ) -> ExternalLookup<R>;

    /// A provider's objects that have an index value, in order of name. None of them is `Absent`.
    async fn find_external<R: ContractFields>(
        &self,
        provider: &ProviderKind,
        index: Index,
    ) -> Result<Vec<ExternalLookup<R>>, Wait>;
}

impl ClusterApiView for View {
    async fn cluster(&self, key: &Key) -> Result<Option<Arc<Cluster>>, Wait> {
        self.get_parent(key).await
    }

    async fn provider_kind(
        &self,
        group: &str,
        kind: &str,
    ) -> Result<Result<ProviderKind, LookupError>, Wait> {
        let definitions =
            self.find::<CustomResourceDefinition>(CustomResourceDefinition::of_kind(group, kind)).await?;
        Ok(ProviderKind::resolve(group, kind, definitions.iter().map(AsRef::as_ref)))
    }

    async fn external<R: ContractFields>(
        &self,
        namespace: &str,
        reference: &ObjectRef,
    ) -> Result<ExternalLookup<R>, Wait> {
        Ok(match self.provider_kind(&reference.api_group, &reference.kind).await? {
            Ok(provider) => self.external_of_kind(provider, Key::new(namespace, &reference.name)).await,
            Err(unusable) => ExternalLookup::Unusable(unusable),
        })
    }

    async fn external_of_kind<R: ContractFields>(
        &self,
        provider: ProviderKind,
        key: Key,
    ) -> ExternalLookup<R> {
        match self.get_dynamic(&provider.kind, &key).await {
            Ok(Some(object)) => read_as_role(&provider, &object).await,
            Ok(None) => ExternalLookup::Absent(provider.kind, key),
            Err(wait) => ExternalLookup::Unusable(LookupError::unreadable(wait.message)),
        }
    }

    async fn find_external<R: ContractFields>(
        &self,
        provider: &ProviderKind,
        index: Index,
    ) -> Result<Vec<ExternalLookup<R>>, Wait> {
        let mut found: Vec<ExternalLookup<R>> = Vec::new();
        for object in self.find_dynamic(&provider.kind, index).await? {
            found.push(read_as_role(provider, &object).await);
        }
        Ok(found)
    }
}

async fn read_as_role<R: ContractFields>(
    provider: &ProviderKind,
    object: &DynamicObject,
) -> ExternalLookup<R> {
    // Each read makes a copy of its own, which counts towards the reconcile's memory for as long as it is kept.
    let counted = if R::KEEPS_WHOLE_OBJECT {
        capstan_limits::reserve_object(object.weight()).await
    } else {
        capstan_limits::require_object(object.weight())
    };
    match counted.map_err(String::from).and_then(|()| provider.read(&object.read()?)) {
        Ok(external) => ExternalLookup::Found(Box::new(external)),
        Err(cause) => {
            let message = format!("{} {} cannot be read: {cause}", provider.kind.name, object.key.name);
            ExternalLookup::Unusable(LookupError::unreadable(message))
        }
    }
}
