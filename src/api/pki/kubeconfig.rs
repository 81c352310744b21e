//! Kubeconfigs that sign in with a client certificate.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::{Algorithm, Authority, Error, KeyPair, Subject, Validity, validity};
use crate::{SignedDuration, Timestamp};

const ADMIN_LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);

/// The content of the Secret `<cluster>-kubeconfig`: an administrator's access for a year.
pub fn admin_kubeconfig(
    cluster: &str,
    server: &str,
    authority: &Authority,
    algorithm: Algorithm,
    now: Timestamp,
) -> Result<String, Error> {
    let admin = Subject::Client { name: "kubernetes-admin", groups: &["system:masters"] };
    let client = authority.issue(admin, algorithm, ADMIN_LIFETIME, now)?;
    Ok(kubeconfig(cluster, server, authority.bundle(), &format!("{cluster}-admin"), &client))
}

/// A kubeconfig with one context, `<user>@<cluster>`. `server` is a URL, and `trusted` is PEM.
pub fn kubeconfig(cluster: &str, server: &str, trusted: &str, user: &str, client: &KeyPair) -> String {
    // These are quoted as JSON strings, which are valid YAML, so that a cluster may be called `no` or `123`.
    let [context, cluster, server, user] =
        [&format!("{user}@{cluster}"), cluster, server, user].map(Value::from);
    let [trusted, certificate, key] =
        [trusted, &client.certificate, &client.key].map(|pem| BASE64_STANDARD.encode(pem));
    format!(
        "\
apiVersion: v1
kind: Config
clusters:
- name: {cluster}
  cluster:
    server: {server}
    certificate-authority-data: {trusted}
users:
- name: {user}
  user:
    client-certificate-data: {certificate}
    client-key-data: {key}
contexts:
- name: {context}
  context:
    cluster: {cluster}
    user: {user}
current-context: {context}
"
    )
}

/// The validity of the kubeconfig's client certificate that expires first, if it has any.
pub fn kubeconfig_validity(kubeconfig: &[u8]) -> Option<Validity> {
    let config: Value = serde_saphyr::from_slice(kubeconfig).ok()?;
    let of_user = |user: &Value| {
        let pem = BASE64_STANDARD.decode(user["user"]["client-certificate-data"].as_str()?).ok()?;
        validity(&String::from_utf8_lossy(&pem)).ok()
    };
    config["users"].as_array()?.iter().filter_map(of_user).min_by_key(|validity| validity.not_after)
}

/// The PEM of the kubeconfig's first client certificate.
pub fn kubeconfig_client_certificate(kubeconfig: &[u8]) -> Option<String> {
    embedded_pem(kubeconfig, "/users/0/user/client-certificate-data")
}

/// The PEM of the certificates that the kubeconfig's first cluster is verified with.
pub fn kubeconfig_authorities(kubeconfig: &[u8]) -> Option<String> {
    embedded_pem(kubeconfig, "/clusters/0/cluster/certificate-authority-data")
}

fn embedded_pem(kubeconfig: &[u8], pointer: &str) -> Option<String> {
    let config: Value = serde_saphyr::from_slice(kubeconfig).ok()?;
    String::from_utf8(BASE64_STANDARD.decode(config.pointer(pointer)?.as_str()?).ok()?).ok()
}

/// The URL of the kubeconfig's first cluster.
pub fn kubeconfig_server(kubeconfig: &[u8]) -> Option<String> {
    let config: Value = serde_saphyr::from_slice(kubeconfig).ok()?;
    config["clusters"][0]["cluster"]["server"].as_str().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_admin_kubeconfig_has_the_usual_names_and_lasts_a_year() {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let ca = Authority::generate("kubernetes", Algorithm::EcdsaP256, ADMIN_LIFETIME * 10, now).unwrap();
        let authority = Authority::load(&ca).unwrap();
        let text =
            admin_kubeconfig("123", "https://[::1]:6443", &authority, Algorithm::EcdsaP256, now).unwrap();

        let config: Value = serde_saphyr::from_str(&text).unwrap();
        assert_eq!(config["current-context"], "123-admin@123");
        assert_eq!(
            config["contexts"][0]["context"],
            serde_json::json!({"cluster": "123", "user": "123-admin"})
        );
        assert_eq!(config["clusters"][0]["cluster"]["server"], "https://[::1]:6443");
        assert_eq!(kubeconfig_validity(text.as_bytes()).unwrap().not_after, now + ADMIN_LIFETIME);
        assert_eq!(kubeconfig_validity(b"users: [{name: a, user: {token: b}}]"), None);
    }
}
