//! Looks up kinds through API discovery, which also works for users who may not read CRDs.

use std::collections::HashMap;

use capstan_api::Kind;
use capstan_api::contract::LookupError;
use capstan_runtime::ApiClient;

pub struct Discovery {
    client: ApiClient,
    /// The results so far, by API group and kind.
    results: HashMap<(String, String), Result<Kind, LookupError>>,
}

impl Discovery {
    pub fn new(client: ApiClient) -> Self {
        Self { client, results: HashMap::new() }
    }

    pub fn forget_failures(&mut self) {
        self.results.retain(|_, result| result.is_ok());
    }

    pub async fn kind(&mut self, group: &str, name: &str) -> Result<Kind, LookupError> {
        let key = (group.to_owned(), name.to_owned());
        if let Some(result) = self.results.get(&key) {
            return result.clone();
        }
        let result = match self.client.discover(group, name).await {
            Ok(Some(kind)) => Ok(kind),
            Err(error) if error.code() != Some(404) => {
                Err(LookupError::unreadable(format!("{name} cannot be looked up: {error}")))
            }
            _ => Err(LookupError::not_installed(group, name)),
        };
        self.results.insert(key, result.clone());
        result
    }
}
