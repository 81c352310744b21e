//! The webhook server, its certificate and its rules. Every replica runs the server, whether or not it is the leader.

pub mod admission;
mod certificate;
mod conversion;
pub mod guard;
mod queue;
mod reader;
mod routes;
mod size;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use capstan_api::{self, Key};
use capstan_limits::weight;
use capstan_runtime::telemetry::{critical, listen};
use capstan_runtime::{ApiClient, Cache};
use capstan_serving::{Https, ServerCertificate, TlsVersion};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

pub use self::certificate::Timing;
use self::certificate::{CertificateRotator, MountedCertificate, ObjectNames};
use self::conversion::Converter;
pub use self::conversion::await_conversion;
use self::reader::FactsReader;

#[derive(clap::Args)]
#[group(id = "webhooks")]
pub struct Options {
    /// The port of the webhook server; 0 for no webhooks, and no upkeep of their certificate.
    #[arg(long, default_value_t = 9443, value_name = "PORT")]
    webhook_port: u16,
    /// The IP address that the webhook server listens on.
    #[arg(long, default_value = "::", value_name = "IP")]
    webhook_host: IpAddr,
    /// Serve and reload the certificate in this folder. Without it, Capstan issues one and injects its CA.
    #[arg(long, value_name = "DIR")]
    webhook_cert_dir: Option<PathBuf>,
    /// The certificate's file in --webhook-cert-dir.
    #[arg(long, default_value = "tls.crt", value_name = "FILE")]
    webhook_cert_name: PathBuf,
    /// The key's file in --webhook-cert-dir.
    #[arg(long, default_value = "tls.key", value_name = "FILE")]
    webhook_key_name: PathBuf,
    /// The Service, in the manager's own namespace, that the issued certificate is for.
    #[arg(long, default_value = "capi-webhook-service", value_parser = parse_name, value_name = "NAME")]
    webhook_service: String,
    /// The Secret, in the manager's own namespace, that holds the issued certificate.
    #[arg(long, default_value = "capi-webhook-service-cert", value_parser = parse_name, value_name = "NAME")]
    webhook_secret: String,
    /// The two webhook configurations that get the issued certificate's CA.
    #[arg(long, value_parser = parse_two_names, value_name = "MUTATING,VALIDATING")]
    #[arg(default_value = "capi-mutating-webhook-configuration,capi-validating-webhook-configuration")]
    webhook_configurations: [String; 2],
    /// The oldest TLS version that the webhook and metrics servers accept.
    #[arg(long, value_enum, default_value = "VersionTLS12", value_name = "VERSION")]
    pub tls_min_version: TlsVersion,

    #[arg(skip)]
    pub timing: Timing,
}

/// The running server, if there is one, and the task that keeps its certificate current.
pub struct Webhooks(Option<(Https, AbortOnDropHandle<()>)>);

impl Options {
    pub fn is_on(&self) -> bool {
        self.webhook_port != 0
    }

    /// Returns once the port serves a certificate that the API server trusts. If the API server is down, this waits for
    /// it. `watched` is the only namespace that the manager may read, or empty for all. `cache` is used to read CRDs.
    pub async fn start(
        &self,
        client: &ApiClient,
        cache: &Cache,
        own_namespace: &str,
        watched: &str,
    ) -> anyhow::Result<Webhooks> {
        if !self.is_on() {
            return Ok(Webhooks(None));
        }
        let identity = Arc::new(ServerCertificate::default());
        let certificate_task = if let Some(dir) = &self.webhook_cert_dir {
            let (certificate, key) = (dir.join(&self.webhook_cert_name), dir.join(&self.webhook_key_name));
            let mounted = MountedCertificate::load(certificate, key, identity.clone()).await?;
            tokio::spawn(critical("webhook certificate", mounted.run(self.timing.poll)))
        } else {
            let names = ObjectNames {
                service: Key::new(own_namespace, &self.webhook_service),
                secret: Key::new(own_namespace, &self.webhook_secret),
                configurations: self.webhook_configurations.clone(),
            };
            let rotator =
                CertificateRotator::start(client, cache, names, identity.clone(), self.timing).await;
            tokio::spawn(critical("webhook certificate", rotator.run()))
        };
        let certificate_task = AbortOnDropHandle::new(certificate_task);
        let address = SocketAddr::new(self.webhook_host, self.webhook_port);
        let listener = listen(&address.to_string()).await?;
        let reader = FactsReader { client: client.clone(), namespace: watched.to_owned() };
        let converter = Converter::new(cache);
        let guard = guard::Guard::new(client.clone());
        let routes = routes::routes(move |path, body| match path {
            capstan_api::conversion::PATH => Some(converter.review(body)),
            guard::PATH => Some(Handle::current().block_on(guard.review(body.as_bytes())).to_string()),
            _ => admit(&reader, path, body).map(|reply| reply.to_string()),
        });
        let https = Https::serve(listener, identity, self.tls_min_version, routes)?;
        tracing::info!(%address, "serving webhooks");
        Ok(Webhooks(Some((https, certificate_task))))
    }
}

impl Webhooks {
    /// Closes the port, and waits for the requests in flight.
    pub async fn stop(self) {
        if let Some((https, _certificate_task)) = self.0 {
            https.stop().await;
        }
    }
}

/// Answers an AdmissionReview, or returns `None` if no hook has this path. It runs on a thread that may block, so that
/// decoding a long list of Clusters delays nothing else.
fn admit(reader: &FactsReader, path: &str, review: &str) -> Option<Value> {
    /// The rules parse the object and the stored one, and default a copy of each.
    const COPIES: usize = 3;
    admission::HOOKS.iter().find(|hook| hook.path() == path)?;
    let shortened = match size::check(review) {
        Ok(shortened) => shortened,
        Err(message) => return Some(size::refusal(review, 413, &message)),
    };
    let (runtime, body) = (Handle::current(), shortened.as_bytes());
    if let Err(exceeded) = runtime.block_on(capstan_limits::reserve(COPIES * weight::of_json(&shortened))) {
        return Some(size::reply_over_limit(review, exceeded, false));
    }
    let related = runtime.block_on(reader.fetch(&admission::objects_to_read(path, body)));
    let related = related.map_err(|error| format!("{error:#}"));
    if let Err(error) = &related {
        tracing::warn!(error, "refusing a request that cannot be checked");
    }
    let reply = admission::review(path, body, &related);
    // If a limit was exceeded, the rules were cut short and their reply cannot be trusted.
    match capstan_limits::check() {
        Ok(()) => reply,
        Err(exceeded) => Some(size::reply_over_limit(review, exceeded, true)),
    }
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    let is_label = |label: &str| {
        let is_allowed = |letter| matches!(letter, 'a'..='z' | '0'..='9' | '-');
        !label.is_empty() && label.chars().all(is_allowed) && label.trim_matches('-') == label
    };
    (text.len() <= 253 && text.split('.').all(is_label))
        .then(|| text.to_owned())
        .ok_or("a name has lower-case letters, digits, dashes and dots")
}

fn parse_two_names(text: &str) -> Result<[String; 2], &'static str> {
    let (mutating, validating) = text.split_once(',').ok_or("expected two names with a comma between")?;
    Ok([parse_name(mutating)?, parse_name(validating)?])
}
