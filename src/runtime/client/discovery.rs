//! API discovery, which every user may read. kube's own discovery would bypass this client's rate and size limits.

use capstan_meta::Kind;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};

use super::request::escape;
use super::{ApiClient, ApiError, JSON};

#[derive(Clone)]
pub struct ServedKind {
    pub kind: Kind,
    pub is_namespaced: bool,
}

impl ApiClient {
    /// The resources that the server has at an API version, such as `v1` or `apps/v1`. A subresource is named like
    /// `pods/eviction`.
    pub async fn api_resources(&self, api_version: &str) -> Result<APIResourceList, ApiError> {
        let path = match api_version.split_once('/') {
            Some((group, version)) => format!("/apis/{}/{}", escape(group), escape(version)),
            None => format!("/api/{}", escape(api_version)),
        };
        Ok(serde_json::from_str(&self.read(&path, JSON).await?)?)
    }

    /// The kinds that the server has at an API version.
    pub async fn served_kinds(&self, api_version: &str) -> Result<Vec<ServedKind>, ApiError> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resources = self.api_resources(api_version).await?.resources.into_iter();
        let served = resources.filter(|resource| !resource.name.contains('/')).map(|resource| ServedKind {
            kind: Kind {
                group: group.to_owned().into(),
                version: version.to_owned().into(),
                name: resource.kind.into(),
                plural: resource.name.into(),
            },
            is_namespaced: resource.namespaced,
        });
        Ok(served.collect())
    }

    /// The kind at the most preferred version that has it, or `None` if the server does not have it.
    pub async fn discover(&self, group: &str, name: &str) -> Result<Option<Kind>, ApiError> {
        let found: APIGroup = match self.read(&format!("/apis/{}", escape(group)), JSON).await {
            Err(error) if error.code() == Some(404) => return Ok(None),
            reply => serde_json::from_str(&reply?)?,
        };
        // The server lists a group's versions in order of preference.
        for version in found.versions {
            let served = self.served_kinds(&version.group_version).await?;
            if let Some(served) = served.into_iter().find(|served| served.kind.name == name) {
                return Ok(Some(served.kind));
            }
        }
        Ok(None)
    }
}
