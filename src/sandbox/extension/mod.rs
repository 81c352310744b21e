//! `capstan sandbox extension`: serves the example Runtime Extension, and registers it with the sandbox.

mod handlers;

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::routing::post;
use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::{Algorithm, Authority, Subject};
use capstan_api::{SignedDuration, Timestamp};
use capstan_serving::{Https, ServerCertificate, TlsVersion};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::net::TcpListener;

pub use self::handlers::answer;
use crate::client::{Client, text};
use crate::{KUBECONFIG, Sandbox, network};

const CONFIG: &str = "/apis/runtime.cluster.x-k8s.io/v1beta2/extensionconfigs/example";

impl Sandbox {
    /// Serves until the process is stopped, and gives `print` a line for each call. The ExtensionConfig stays
    /// afterwards, as it would if a real extension went down.
    pub async fn run_extension(&self, print: fn(&str)) -> Result<()> {
        self.settings()?;
        let [address] = network::reserve()?;
        let (now, year, host) =
            (Timestamp::now(), SignedDuration::from_hours(365 * 24), address.ip().to_string());
        let authority = Authority::generate("example-extension-ca", Algorithm::EcdsaP256, year, now)?;
        let subject = Subject::Server { name: "example-extension", hosts: &[&host] };
        let certificate = Arc::new(ServerCertificate::default());
        certificate.set(&Authority::load(&authority)?.issue(subject, Algorithm::EcdsaP256, year, now)?)?;

        let routes = Router::new().fallback(post(async move |body: String| {
            let request: Value = serde_json::from_str(&body).map_err(|_| StatusCode::BAD_REQUEST)?;
            let reply = answer(&request).ok_or(StatusCode::NOT_FOUND)?;
            print(&summary(&request, &reply));
            Ok::<String, StatusCode>(reply.to_string())
        }));
        let _server =
            Https::serve(TcpListener::bind(address).await?, certificate, TlsVersion::Tls12, routes)?;

        let endpoint = json!({"url": format!("https://{address}"), "caBundle": BASE64_STANDARD.encode(&authority.certificate)});
        let config = json!({
            "apiVersion": "runtime.cluster.x-k8s.io/v1beta2",
            "kind": "ExtensionConfig",
            "metadata": {"name": "example"},
            "spec": {"clientConfig": endpoint},
        });
        Client::from_kubeconfig(&self.dir.join(KUBECONFIG)).await?.apply(CONFIG, &config).await?;
        print(&format!("ExtensionConfig example is served at https://{address}. Press Ctrl-C to stop."));
        std::future::pending().await
    }
}

fn summary(request: &Value, reply: &Value) -> String {
    let subjects = [&request["cluster"], &request["desired"]["machine"], &request["desired"]["machineSet"]];
    let name = subjects.iter().find_map(|subject| subject["metadata"]["name"].as_str()).unwrap_or_default();
    let hook = text(&request["kind"]).trim_end_matches("Request");
    format!("{hook:<29} {name} {}", text(&reply["message"])).trim_end().to_owned()
}
