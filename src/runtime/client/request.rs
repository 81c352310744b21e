//! Builds requests with kube's `Request`, for kinds that are known only at run time.

use capstan_meta::{Key, Kind};
use kube::Resource;
use kube::core::params::{DeleteParams, ListParams, Patch, PatchParams, PostParams, WatchParams};
use kube::core::{ApiResource, DynamicObject};
use serde_json::Value;

use super::error::ApiError;

pub(crate) type HttpRequest = http::Request<Vec<u8>>;

/// Which objects of a kind the server is to send. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    /// An empty namespace means all of them, or a cluster-scoped kind.
    pub namespace: String,
    /// As `kubectl get --selector` takes them.
    pub labels: String,
    /// As `kubectl get --field-selector` takes them.
    pub fields: String,
}

impl Filter {
    pub fn namespace(namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..Self::default() }
    }
}

/// The URL of one page of a list. `token` is from the page before, and is empty for the first.
pub fn list_request(kind: &Kind, filter: &Filter, limit: u32, token: &str) -> Result<String, ApiError> {
    let params = ListParams {
        label_selector: non_empty(&filter.labels),
        field_selector: non_empty(&filter.fields),
        limit: Some(limit),
        continue_token: non_empty(token),
        ..ListParams::default()
    };
    Ok(collection(kind, &filter.namespace).list(&params)?.uri().to_string())
}

/// The URL of a watch that has bookmarks, and that the server ends after `seconds`. It starts after `version`. Without
/// one it is a streaming list, which first sends every object as it is now.
pub(crate) fn watch_request(
    kind: &Kind,
    filter: &Filter,
    version: Option<u64>,
    seconds: u32,
) -> Result<String, ApiError> {
    let params = WatchParams {
        label_selector: non_empty(&filter.labels),
        field_selector: non_empty(&filter.fields),
        timeout: Some(seconds),
        send_initial_events: version.is_none(),
        ..WatchParams::default()
    };
    let version = version.map(|version| version.to_string()).unwrap_or_default();
    Ok(collection(kind, &filter.namespace).watch(&params, &version)?.uri().to_string())
}

pub(crate) fn object_path(kind: &Kind, key: &Key) -> Result<String, ApiError> {
    Ok(format!("{}/{}", collection(kind, &key.namespace).url_path, escape(valid_name(key)?)))
}

/// A request that changes something, or a dry run of one. `body` is kept to take its values out of an error message.
pub(crate) struct Mutation<'a> {
    pub(super) request: HttpRequest,
    pub(super) body: &'a Value,
}

impl<'a> Mutation<'a> {
    pub(crate) fn create(
        kind: &Kind,
        namespace: &str,
        params: &PostParams,
        body: &'a Value,
    ) -> Result<Self, ApiError> {
        Ok(Self { request: collection(kind, namespace).create(params, body.to_string().into_bytes())?, body })
    }

    pub(crate) fn replace(
        kind: &Kind,
        key: &Key,
        params: &PostParams,
        body: &'a Value,
    ) -> Result<Self, ApiError> {
        let request = collection(kind, &key.namespace).replace(
            valid_name(key)?,
            params,
            body.to_string().into_bytes(),
        )?;
        Ok(Self { request, body })
    }

    pub(crate) fn apply(
        kind: &Kind,
        key: &Key,
        params: &PatchParams,
        body: &'a Value,
    ) -> Result<Self, ApiError> {
        Ok(Self {
            request: collection(kind, &key.namespace).patch(valid_name(key)?, params, &Patch::Apply(body))?,
            body,
        })
    }

    pub(crate) fn merge_patch(
        kind: &Kind,
        key: &Key,
        params: &PatchParams,
        body: &'a Value,
    ) -> Result<Self, ApiError> {
        Ok(Self {
            request: collection(kind, &key.namespace).patch(valid_name(key)?, params, &Patch::Merge(body))?,
            body,
        })
    }

    pub(crate) fn merge_patch_status(
        kind: &Kind,
        key: &Key,
        params: &PatchParams,
        body: &'a Value,
    ) -> Result<Self, ApiError> {
        let collection = collection(kind, &key.namespace);
        Ok(Self {
            request: collection.patch_subresource("status", valid_name(key)?, params, &Patch::Merge(body))?,
            body,
        })
    }

    pub(crate) fn delete(kind: &Kind, key: &Key, params: &DeleteParams) -> Result<Self, ApiError> {
        Ok(Self {
            request: collection(kind, &key.namespace).delete(valid_name(key)?, params)?,
            body: &Value::Null,
        })
    }

    pub(crate) fn evict(kind: &Kind, key: &Key, eviction: &'a Value) -> Result<Self, ApiError> {
        let (collection, data) = (collection(kind, &key.namespace), eviction.to_string().into_bytes());
        let request =
            collection.create_subresource("eviction", valid_name(key)?, &PostParams::default(), data)?;
        Ok(Self { request, body: eviction })
    }

    /// kube has no parameter for this on a create. As with kubectl, the server then refuses a misspelt field.
    pub(crate) fn with_strict_validation(mut self) -> Result<Self, ApiError> {
        let uri = format!("{}&fieldValidation=Strict", self.request.uri());
        *self.request.uri_mut() = uri.parse().map_err(http::Error::from)?;
        Ok(self)
    }
}

/// Escapes text for a segment of a path.
pub(super) fn escape(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

fn collection(kind: &Kind, namespace: &str) -> kube::core::Request {
    let resource = ApiResource {
        group: kind.group.to_string(),
        version: kind.version.to_string(),
        api_version: kind.api_version(),
        kind: kind.name.to_string(),
        plural: kind.plural.to_string(),
    };
    let namespace = non_empty(&escape(namespace));
    kube::core::Request::new(DynamicObject::url_path(&resource, namespace.as_deref()))
}

fn valid_name(key: &Key) -> Result<&str, ApiError> {
    // Each of these would address the whole collection, or something outside it. No name may have a `%`.
    if matches!(key.name.as_str(), "" | "." | "..") || key.name.contains(['/', '%']) {
        return Err(ApiError::BadName(key.name.clone()));
    }
    Ok(&key.name)
}

fn non_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[test]
    fn a_name_cannot_address_anything_but_one_object() {
        let kind = <Secret as capstan_meta::Resource>::KIND;
        let paths = |name| {
            let key = Key::new("a", name);
            let delete = Mutation::delete(&kind, &key, &DeleteParams::default()).ok();
            [object_path(&kind, &key).ok(), delete.map(|delete| delete.request.uri().path().to_owned())]
        };
        for (name, expected) in [
            ("b", Some("/api/v1/namespaces/a/secrets/b")),
            ("b?watch", Some("/api/v1/namespaces/a/secrets/b%3Fwatch")),
            ("", None),
            (".", None),
            ("a%2F", None),
            ("..", None),
            ("../../other/secrets/b", None),
        ] {
            assert_eq!(paths(name).each_ref().map(Option::as_deref), [expected; 2]);
        }
    }
}
