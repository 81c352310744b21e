//! The connections to each extension, and the limits on the calls to it.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::{ExtensionConfig, ExtensionEndpoint, MetaExt};
use capstan_limits::Slots;
use capstan_runtime::{ApiClient, HttpsClient, client_config};
use kube::config::{AuthInfo, Cluster};
use parking_lot::Mutex;

use crate::Options;
use crate::tunnel::Tunnel;

/// The most calls to one extension at a time. One namespace may have half of them, here and in the next limit.
const MAX_CALLS: usize = 16;
/// The most bytes of the requests that are being sent to one extension, or wait for their turn.
pub(crate) const MAX_QUEUED_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct Endpoints {
    options: Options,
    /// Set if Services are reached by a port-forward.
    management: Option<ApiClient>,
    /// By the ExtensionConfig's name.
    known: Mutex<HashMap<String, Arc<Endpoint>>>,
}

pub(crate) struct Endpoint {
    pub calls: Slots,
    pub queued_bytes: Slots,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
}

pub(crate) struct Connection {
    pub client: HttpsClient,
    /// The host and port, for metrics.
    pub host: String,
    settings: Settings,
    _tunnel: Option<Tunnel>,
}

/// A connection is replaced when one of these changes.
#[derive(PartialEq)]
struct Settings {
    endpoint: ExtensionEndpoint,
    /// The client certificate and its key, in base64.
    identity: [Option<String>; 2],
}

impl Endpoints {
    pub(crate) fn new(options: Options, management: Option<ApiClient>) -> Self {
        Self { options, management, known: Mutex::default() }
    }

    pub(crate) fn of(&self, config: &ExtensionConfig) -> Arc<Endpoint> {
        let new = || Endpoint {
            calls: Slots::new(MAX_CALLS, MAX_CALLS / 2),
            queued_bytes: Slots::new(MAX_QUEUED_BYTES, MAX_QUEUED_BYTES / 2),
            connection: tokio::sync::Mutex::default(),
        };
        self.known.lock().entry(config.metadata.name().to_owned()).or_insert_with(|| Arc::new(new())).clone()
    }

    pub(crate) async fn connect(&self, config: &ExtensionConfig) -> Result<Arc<Connection>> {
        let Options { runtime_extension_client_cert_file, runtime_extension_client_key_file } = &self.options;
        let mut identity = [None, None];
        for (path, text) in [runtime_extension_client_cert_file, runtime_extension_client_key_file]
            .into_iter()
            .zip(&mut identity)
        {
            if let Some(path) = path {
                let bytes =
                    tokio::fs::read(path).await.with_context(|| format!("reading {}", path.display()))?;
                *text = Some(BASE64_STANDARD.encode(bytes));
            }
        }
        let settings = Settings { endpoint: config.spec.client_config.clone(), identity };
        let endpoint = self.of(config);
        let mut current = endpoint.connection.lock().await;
        if let Some(connection) = current.as_ref().filter(|connection| connection.settings == settings) {
            return Ok(connection.clone());
        }
        Ok(current.insert(Arc::new(self.open(settings).await?)).clone())
    }

    async fn open(&self, settings: Settings) -> Result<Connection> {
        let ExtensionEndpoint { url, service, ca_bundle } = &settings.endpoint;
        let mut server = Cluster {
            server: url.clone(),
            certificate_authority_data: ca_bundle.clone(),
            ..Cluster::default()
        };
        let mut tunnel = None;
        if let Some(service) = service {
            let (host, port) =
                (format!("{}.{}.svc", service.name, service.namespace), service.port.unwrap_or(443));
            if let Some(client) = &self.management {
                tunnel = Tunnel::open(client, service, port).await;
            }
            let address =
                tunnel.as_ref().map_or_else(|| format!("{host}:{port}"), |it| it.address.to_string());
            server.server = Some(format!("https://{address}{}", service.path.as_deref().unwrap_or_default()));
            server.tls_server_name = Some(host);
        }
        let [certificate, key] = settings.identity.clone();
        let user = AuthInfo {
            client_certificate_data: certificate,
            client_key_data: key.map(Into::into),
            ..AuthInfo::default()
        };
        let config = client_config::of(&server, user)
            .ok()
            .context("spec.clientConfig has no valid URL or caBundle")?;
        // Requests can have secrets, and the webhook that refuses other schemes may not have been installed.
        anyhow::ensure!(
            config.cluster_url.scheme_str() == Some("https"),
            "spec.clientConfig.url is not an https URL"
        );
        let authority = config.cluster_url.authority().map_or("", |it| it.as_str());
        let host = authority.rsplit('@').next().unwrap_or_default().to_owned();
        Ok(Connection { client: HttpsClient::new(config)?, host, settings, _tunnel: tunnel })
    }
}
