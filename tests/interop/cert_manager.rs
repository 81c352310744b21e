//! Stands in for cert-manager, which upstream and clusterctl require.

use std::fs;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::{Algorithm, Authority, Subject};
use capstan_api::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::site::{CRDS, Site};
use super::{items, text};
use crate::support::provider;

pub const INJECT: &str = "cert-manager.io/inject-ca-from";

pub fn crds() -> Vec<Value> {
    let crd = |kind| provider::crd(kind).to_string().replace(provider::GROUP, "cert-manager.io");
    ["Issuer", "Certificate"].map(|kind| serde_json::from_str(&crd(kind)).unwrap()).into()
}

/// Fulfils the Certificate `PREFIX-serving-cert`, and injects its CA where annotations ask. Returns the folder that a
/// Pod would mount.
pub fn issue(site: &Site, prefix: &str) -> PathBuf {
    issue_in(site, &format!("{prefix}-system"), &format!("{prefix}-serving-cert"))
}

/// The same for any Certificate.
pub fn issue_in(site: &Site, namespace: &str, name: &str) -> PathBuf {
    let home = site.namespace(namespace);
    let wanted = home.get(&format!("Certificate/{name}"))["spec"].take();
    let hosts: Vec<&str> = items(&wanted["dnsNames"]).iter().map(text).collect();
    let (algorithm, day, now) = (Algorithm::EcdsaP256, SignedDuration::from_hours(24), Timestamp::now());
    let ca = Authority::load(&Authority::generate(name, algorithm, day, now).unwrap()).unwrap();
    let pair = ca.issue(Subject::Server { name: "webhook", hosts: &hosts }, algorithm, day, now).unwrap();

    let files = json!({"ca.crt": ca.bundle(), "tls.crt": pair.certificate, "tls.key": pair.key});
    home.apply(json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": wanted["secretName"]},
        "type": "kubernetes.io/tls", "stringData": files,
    }));
    let folder = site.cluster.scratch.join(namespace).join(name);
    fs::create_dir_all(&folder).unwrap();
    for (name, content) in files.as_object().unwrap() {
        fs::write(folder.join(name), text(content)).unwrap();
    }
    inject(site, &format!("{namespace}/{name}"), &BASE64_STANDARD.encode(ca.bundle()));
    folder
}

fn inject(site: &Site, certificate: &str, bundle: &str) {
    let hooks = |r#type| format!("/apis/admissionregistration.k8s.io/v1/{type}webhookconfigurations");
    for collection in [CRDS.to_owned(), hooks("mutating"), hooks("validating")] {
        let all = site.cluster.get(&collection).unwrap();
        for object in
            items(&all["items"]).iter().filter(|it| it["metadata"]["annotations"][INJECT] == certificate)
        {
            let hooks = (0..items(&object["webhooks"]).len()).map(|index| format!("/webhooks/{index}"));
            let conversion =
                object.pointer("/spec/conversion/webhook").map(|_| "/spec/conversion/webhook".to_owned());
            let add = |place| json!({"op": "add", "path": format!("{place}/clientConfig/caBundle"), "value": bundle});
            let path = format!("{collection}/{}?fieldManager=cainjector", text(&object["metadata"]["name"]));
            let patch: Value = hooks.chain(conversion).map(add).collect();
            site.cluster.request("PATCH", &path, "application/json-patch+json", &patch).unwrap();
        }
    }
}
