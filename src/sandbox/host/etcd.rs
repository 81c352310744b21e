//! Calls etcd's JSON gateway to probe a member, and to add a member: first as a learner, then as a voter.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::kubeadm::Flags;
use crate::client::{Client, items, text, with_retries};
use crate::files;

/// Uses the credentials that kubeadm made for the API server.
pub(super) async fn connect(member: SocketAddr, api_server: &Flags) -> Result<Client> {
    let file = |flag| files::read(Path::new(api_server.get(flag).unwrap_or_default()));
    let user = json!({
        "client-certificate-data": BASE64_STANDARD.encode(file("etcd-certfile")?),
        "client-key-data": BASE64_STANDARD.encode(file("etcd-keyfile")?),
    });
    Client::with_credentials(&format!("https://{member}"), &file("etcd-cafile")?, user).await
}

/// Succeeds if the member has a leader. This avoids `/health`, because etcd 3.4 logs a line for every request to it.
pub(super) async fn probe(member: &Client) -> Result<()> {
    let status = member.create("/v3/maintenance/status", &json!({})).await?;
    ensure!(!matches!(text(&status["leader"]), "" | "0"), "it has no leader");
    Ok(())
}

/// Whether a stopped member was removed from the cluster. This reads its log, because its peers may be gone.
pub(super) fn was_removed(log: &Path) -> bool {
    let log = std::fs::read(log).unwrap_or_default();
    String::from_utf8_lossy(&log).contains("the member has been permanently removed from the cluster")
}

/// Adds this host's member to an etcd cluster, through a connection to an existing voter.
pub(super) struct JoiningMember {
    voter: Client,
    peer_url: String,
}

impl JoiningMember {
    pub async fn new(voters: &[SocketAddr], own_peer: SocketAddr, api_server: &Flags) -> Result<Self> {
        let mut answer = Err(anyhow::anyhow!("no control-plane machine is serving"));
        for voter in voters {
            let voter = connect(*voter, api_server).await?;
            let membership = Self { voter, peer_url: format!("https://{own_peer}") };
            answer = membership.members().await.map(|_| membership);
            if answer.is_ok() {
                break;
            }
        }
        answer.context("cannot reach etcd")
    }

    /// Adds the member as a learner unless it is listed already, and returns the value for `--initial-cluster`.
    pub async fn add_learner(&self, name: &str) -> Result<String> {
        // etcd refuses for a few seconds after another member has joined.
        let members = with_retries(async || {
            let members = self.members().await?;
            if self.find_own(&members).is_some() {
                return Ok(members);
            }
            Ok(self.call("add", json!({"peerURLs": [self.peer_url], "isLearner": true})).await?["members"]
                .take())
        });
        let members = members.await.context("cannot add an etcd member")?;
        let entry = |member: &Value| {
            let url = text(&member["peerURLs"][0]);
            // A member has no name until it has started.
            let other = member["name"].as_str().unwrap_or(text(&member["ID"]));
            format!("{}={url}", if url == self.peer_url { name } else { other })
        };
        Ok(items(&members).map(entry).collect::<Vec<_>>().join(","))
    }

    /// Promotes the learner to a voter. Fails until the learner has caught up.
    pub async fn promote(&self) -> Result<()> {
        let members = self.members().await?;
        let own = self.find_own(&members).context("the member was removed")?;
        if own["isLearner"] == true {
            self.call("promote", json!({"ID": own["ID"]})).await?;
        }
        Ok(())
    }

    fn find_own<'a>(&self, members: &'a Value) -> Option<&'a Value> {
        items(members).find(|member| member["peerURLs"][0] == self.peer_url)
    }

    async fn members(&self) -> Result<Value> {
        Ok(self.call("list", json!({})).await?["members"].take())
    }

    async fn call(&self, action: &str, body: Value) -> Result<Value> {
        self.voter.create(&format!("/v3/cluster/member/{action}"), &body).await
    }
}
