//! Finds a kind through API discovery, which is open to users who may not read CRDs.

use std::collections::HashMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};
use serde::de::DeserializeOwned;

use crate::api::Kind;
use crate::contract::Unusable;
use crate::runtime::{ApiError, Server};

pub struct Discovery {
    server: Server,
    answers: HashMap<(String, String), Result<Kind, Unusable>>,
}

impl Discovery {
    pub fn new(server: Server) -> Self {
        Self { server, answers: HashMap::new() }
    }

    pub fn forget_failures(&mut self) {
        self.answers.retain(|_, answer| answer.is_ok());
    }

    pub async fn kind(&mut self, group: &str, name: &str) -> Result<Kind, Unusable> {
        let question = (group.to_owned(), name.to_owned());
        if let Some(answer) = self.answers.get(&question) {
            return answer.clone();
        }
        let answer = match self.search(group, name).await {
            Ok(Some(kind)) => Ok(kind),
            Err(error) if error.code() != Some(404) => {
                Err(Unusable::unreadable(format!("{name} cannot be looked up: {error}")))
            }
            _ => Err(Unusable::not_installed(group, name)),
        };
        self.answers.insert(question, answer.clone());
        answer
    }

    /// The server lists a group's versions in order of preference.
    async fn search(&self, group: &str, name: &str) -> Result<Option<Kind>, ApiError> {
        for version in self.read::<APIGroup>(group).await?.versions {
            let resources = self.read::<APIResourceList>(&version.group_version).await?.resources;
            if let Some(found) =
                resources.into_iter().find(|found| found.kind == name && !found.name.contains('/'))
            {
                return Ok(Some(Kind {
                    group: group.to_owned().into(),
                    version: version.version.into(),
                    name: found.kind.into(),
                    plural: found.name.into(),
                }));
            }
        }
        Ok(None)
    }

    async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        Ok(serde_json::from_str(&self.server.read(&format!("/apis/{path}"), "application/json").await?)?)
    }
}
