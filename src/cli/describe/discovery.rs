//! Finds a kind through API discovery, which is open to users who may not read CRDs.

use std::collections::HashMap;

use capstan_api::Kind;
use capstan_api::contract::Unusable;
use capstan_runtime::ApiClient;

pub struct Discovery {
    server: ApiClient,
    answers: HashMap<(String, String), Result<Kind, Unusable>>,
}

impl Discovery {
    pub fn new(server: ApiClient) -> Self {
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
        let answer = match self.server.discover(group, name).await {
            Ok(Some(kind)) => Ok(kind),
            Err(error) if error.code() != Some(404) => {
                Err(Unusable::unreadable(format!("{name} cannot be looked up: {error}")))
            }
            _ => Err(Unusable::not_installed(group, name)),
        };
        self.answers.insert(question, answer.clone());
        answer
    }
}
