//! The first half of `kubeadm join`: discovers the cluster, verifies its CA, and uses the bootstrap token to get a
//! kubelet certificate.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::{self, KeyPair};
use kube::Config;
use rcgen::{CertificateParams, DistinguishedName, DnType};
use serde_json::{Value, json};

use super::bootstrap::documents;
use crate::client::{Client, items, text, with_retries};
use crate::network;

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

/// A client for a cluster whose CA has been verified, which authenticates with a bootstrap token.
pub(super) struct BootstrapClient {
    client: Client,
    server: String,
    ca_pem: String,
}

impl BootstrapClient {
    pub async fn discover(join_configuration: &Value) -> Result<Self> {
        let discovery = &join_configuration["discovery"]["bootstrapToken"];
        let token =
            discovery["token"].as_str().context("the sandbox can join only with a bootstrap token")?;
        let server = format!("https://{}", network::loopback(text(&discovery["apiServerEndpoint"]))?);

        // The token is not sent until the cluster's CA has been checked against `caCertHashes`.
        let mut anonymous = Config::new(server.parse()?);
        anonymous.accept_invalid_certs = true;
        let anonymous = Client::new(anonymous)?;
        let info = with_retries(async || {
            anonymous.get("/api/v1/namespaces/kube-public/configmaps/cluster-info").await
        });
        let info = info.await.context("cannot read the ConfigMap cluster-info")?;
        let published = documents(text(&info["data"]["kubeconfig"]))?.pop().unwrap_or_default();
        let ca_pem = decode(&published["clusters"][0]["cluster"]["certificate-authority-data"])?;
        ensure!(
            is_pinned(&pki::public_key_hashes(&ca_pem)?, discovery),
            "the cluster's certificate authority matches none of caCertHashes"
        );

        let client = Client::with_credentials(&server, &ca_pem, json!({"token": token})).await?;
        Ok(Self { client, server, ca_pem })
    }

    pub async fn cluster_configuration(&self) -> Result<Value> {
        let stored = self.client.get("/api/v1/namespaces/kube-system/configmaps/kubeadm-config").await;
        let stored = stored.context("cannot read the ConfigMap kubeadm-config with the bootstrap token")?;
        documents(text(&stored["data"]["ClusterConfiguration"]))?.pop().context("kubeadm-config is empty")
    }

    /// Asks for a Node's client certificate, and waits for the cluster's controller manager to sign it.
    pub async fn kubelet_kubeconfig(&self, node: &str) -> Result<String> {
        let user = format!("system:node:{node}");
        let key = rcgen::KeyPair::generate()?;
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        params.distinguished_name.push(DnType::CommonName, &user);
        let request = json!({
            "metadata": {"generateName": "node-csr-"},
            "spec": {
                "request": BASE64_STANDARD.encode(params.serialize_request(&key)?.pem()?),
                "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
                "usages": ["digital signature", "client auth"],
            },
        });
        let request = self.client.create(REQUESTS, &request).await;
        let request = request.context("cannot ask for a certificate with the bootstrap token")?;
        let path = format!("{REQUESTS}/{}", text(&request["metadata"]["name"]));
        let signed = with_retries(async || decode(&self.client.get(&path).await?["status"]["certificate"]));
        let certificate = signed.await.context("the kubelet's certificate was not signed")?;
        let pair = KeyPair { certificate, key: key.serialize_pem() };
        Ok(pki::kubeconfig("default", &self.server, &self.ca_pem, &user, &pair))
    }
}

fn is_pinned(hashes: &[String], discovery: &Value) -> bool {
    let pins: Vec<&str> = items(&discovery["caCertHashes"]).map(text).collect();
    hashes.iter().any(|hash| pins.contains(&hash.as_str()))
        || (pins.is_empty() && discovery["unsafeSkipCAVerification"] == true)
}

fn decode(certificate: &Value) -> Result<String> {
    Ok(String::from_utf8(BASE64_STANDARD.decode(certificate.as_str().context("there is no certificate")?)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authority_is_trusted_by_its_hash_or_by_an_explicit_waiver() {
        for (discovery, expected) in [
            (json!({"caCertHashes": ["sha256:b", "sha256:a"]}), true),
            (json!({"unsafeSkipCAVerification": true}), true),
            (json!({"caCertHashes": ["sha256:b"], "unsafeSkipCAVerification": true}), false),
            (json!({}), false),
        ] {
            assert_eq!(is_pinned(&["sha256:a".to_owned()], &discovery), expected, "{discovery}");
        }
    }
}
