//! Reads a workload cluster's kubeconfig, which anyone who can write a Secret may have written.
//!
//! A kubeconfig can run programs and read files, and would do so inside the manager's container. So only the server,
//! its TLS settings, a proxy and inline credentials are used. No error message quotes the kubeconfig, since it contains
//! secrets.

use std::time::Duration;

use capstan_runtime::{ApiClient, client_config};
use kube::config::{AuthInfo, Cluster, Kubeconfig};

pub(super) const REQUEST_TIME_LIMIT: Duration = Duration::from_secs(10);

pub(super) struct ParsedKubeconfig {
    pub config: kube::Config,
    /// The server's address, proxy and TLS settings. While these stay the same, the kubeconfig is taken to be for the
    /// same cluster.
    pub endpoint: serde_json::Value,
}

/// A client for a command. Whoever wrote the Secret must not get to run programs on the user's computer either.
pub fn client_of(kubeconfig: &[u8]) -> anyhow::Result<ApiClient> {
    let parsed = read(kubeconfig)
        .map_err(|problem| anyhow::anyhow!("the cluster's kubeconfig is refused: {problem}"))?;
    Ok(ApiClient::new(parsed.config, REQUEST_TIME_LIMIT)?)
}

pub(super) fn read(bytes: &[u8]) -> Result<ParsedKubeconfig, String> {
    let text = String::from_utf8_lossy(bytes);
    let file = Kubeconfig::from_yaml(&text).map_err(|_| "it is not a valid kubeconfig")?;
    let (cluster, user) = current_context(&file)?;
    if let Some((field, _)) = forbidden(cluster, &user).into_iter().find(|(_, is_set)| *is_set) {
        return Err(format!("it sets {field}, and only inline certificates, keys and tokens are accepted"));
    }
    if !cluster.server.as_ref().is_some_and(|url| url.starts_with("https://") || url.starts_with("http://")) {
        return Err("its server is not an http or https URL".to_owned());
    }
    let cluster = Cluster {
        server: cluster.server.clone(),
        insecure_skip_tls_verify: cluster.insecure_skip_tls_verify,
        certificate_authority_data: cluster.certificate_authority_data.clone(),
        tls_server_name: cluster.tls_server_name.clone(),
        proxy_url: cluster.proxy_url.clone(),
        ..Cluster::default()
    };
    let user = AuthInfo {
        token: user.token,
        client_certificate_data: user.client_certificate_data,
        client_key_data: user.client_key_data,
        username: user.username,
        password: user.password,
        ..AuthInfo::default()
    };
    let endpoint = serde_json::json!(cluster);
    let config = client_config::of(&cluster, user);
    let mut config = config.map_err(|_| "its server, proxy or certificate authority is malformed")?;
    // The request's time limit is not enough: hyper continues a handshake after its request has taken another
    // connection.
    config.connect_timeout = Some(REQUEST_TIME_LIMIT);
    Ok(ParsedKubeconfig { config, endpoint })
}

/// The cluster and the user of the current context, or of the only context if none is current.
fn current_context(file: &Kubeconfig) -> Result<(&Cluster, AuthInfo), &'static str> {
    let context = match (file.current_context.as_deref(), file.contexts.as_slice()) {
        (None | Some(""), [only]) => Some(only),
        (name, contexts) => contexts.iter().find(|context| Some(context.name.as_str()) == name),
    };
    let context = context.and_then(|named| named.context.as_ref()).ok_or("it has no current context")?;
    let cluster = file.clusters.iter().find(|named| named.name == context.cluster);
    let cluster = cluster.and_then(|named| named.cluster.as_ref()).ok_or("its context names no cluster")?;
    let user = file.auth_infos.iter().find(|named| Some(&named.name) == context.user.as_ref());
    Ok((cluster, user.and_then(|named| named.auth_info.clone()).unwrap_or_default()))
}

/// Each setting that is refused, and whether the kubeconfig has it.
fn forbidden(cluster: &Cluster, user: &AuthInfo) -> [(&'static str, bool); 7] {
    let is_set = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
    [
        ("an exec plugin", user.exec.is_some()),
        ("an auth-provider", user.auth_provider.is_some()),
        ("the file path tokenFile", is_set(&user.token_file)),
        ("the file path client-certificate", is_set(&user.client_certificate)),
        ("the file path client-key", is_set(&user.client_key)),
        ("the file path certificate-authority", is_set(&cluster.certificate_authority)),
        // Ignoring impersonation would give Capstan more rights than the kubeconfig's author intended.
        ("impersonation", is_set(&user.impersonate)),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubeconfig(cluster: &str, user: &str) -> String {
        format!(
            "apiVersion: v1\nkind: Config\ncurrent-context: a\n\
             contexts:\n- name: a\n  context: {{cluster: a, user: a}}\n\
             clusters:\n- name: a\n  cluster: {{server: 'https://127.0.0.1:1', {cluster}}}\n\
             users:\n- name: a\n  user: {{{user}}}\n"
        )
    }

    fn refusal(text: &str) -> String {
        read(text.as_bytes()).err().expect("accepted")
    }

    #[test]
    fn whatever_would_run_or_read_something_local_is_refused_by_name() {
        for (cluster, user, named) in [
            ("", "exec: {command: 'true', apiVersion: client.authentication.k8s.io/v1}", "exec plugin"),
            ("", "auth-provider: {name: gcp}", "auth-provider"),
            ("", "token: a, tokenFile: token", "tokenFile"),
            ("", "client-certificate: a.crt", "client-certificate"),
            ("", "client-key: a.key", "client-key"),
            ("certificate-authority: ca.crt", "token: a", "certificate-authority"),
            ("", "token: a, as: someone", "impersonation"),
        ] {
            let message = refusal(&kubeconfig(cluster, user));
            assert!(message.contains(named), "{message}");
        }
    }

    #[test]
    fn a_broken_file_is_not_quoted() {
        assert_eq!(refusal("users: [{token: hunter2"), "it is not a valid kubeconfig");
        assert_eq!(refusal(""), "it has no current context");
    }

    #[test]
    fn the_way_a_file_was_saved_changes_nothing() {
        let clean = kubeconfig("proxy-url: 'http://127.0.0.1:2', tls-server-name: api", "token: a");
        let expected = read(clean.as_bytes()).unwrap();
        assert_eq!(expected.config.proxy_url.unwrap().port_u16(), Some(2));
        assert_eq!(expected.config.tls_server_name.as_deref(), Some("api"));
        for saved in
            [clean.replace('\n', "\r\n"), format!("\u{feff}{clean}"), format!("---\n---\n{clean}---\n")]
        {
            assert_eq!(read(saved.as_bytes()).unwrap().endpoint, expected.endpoint, "{saved:?}");
        }
    }
}
