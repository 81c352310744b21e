//! Installs a provider with clusterctl, and runs its manager.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::interop::pod::{Pod, Ports};
use crate::interop::site::Site;
use crate::interop::{cert_manager, items, repository, text};
use crate::support::output;

/// A provider's release files, in the site's clusterctl configuration.
pub struct Release {
    label: String,
    /// Where clusterctl looks for templates.
    pub folder: PathBuf,
}

impl Release {
    /// `label` is the provider's name in clusterctl's inventory, and `manifests` is its `config/default`.
    pub fn build(site: &Site, label: &str, manifests: &Path) -> Self {
        let components =
            output(Command::new(site.cluster.bin_dir.join("kubectl")).arg("kustomize").arg(manifests));
        let is_current = components.contains("cluster.x-k8s.io/v1beta2:");
        let contract = if is_current { "v1beta2" } else { "v1beta1" };
        Self {
            label: label.to_owned(),
            folder: repository::add(&site.configuration, label, &components, contract),
        }
    }

    /// Runs `clusterctl init`, with `variables` for the provider's manifests.
    pub fn install(&self, site: &Site, variables: &[(&str, &str)]) {
        let types = ["infrastructure", "bootstrap", "control-plane", "ipam", "runtime-extension"];
        let r#type = types.iter().find(|it| self.label.starts_with(**it)).unwrap();
        let arguments = format!("init --{type} {}", &self.label[r#type.len() + 1..]);
        site.clusterctl_with(&arguments, variables);
    }
}

/// Runs `program` as the only Deployment in `namespace`. `configure` also gets the folder of its serving certificate.
pub fn run(
    site: &Site,
    namespace: &str,
    program: &Path,
    configure: impl FnOnce(&mut Command, &mut Ports, &Path),
) -> Pod {
    let names = |root: &str, resource: &str| -> Vec<String> {
        let list = site.cluster.get(&format!("/apis/{root}/namespaces/{namespace}/{resource}")).unwrap();
        items(&list["items"]).iter().map(|it| text(&it["metadata"]["name"]).to_owned()).collect()
    };
    let mut certificates = PathBuf::new();
    if let Some(name) = names("cert-manager.io/v1", "certificates").iter().find(|it| it.contains("serving")) {
        certificates = cert_manager::issue_in(site, namespace, name);
    }
    let [deployment] = &names("apps/v1", "deployments")[..] else {
        panic!("{namespace} should have exactly one Deployment");
    };
    Pod::run_as(&site.cluster, namespace, deployment, program, |command, ports| {
        configure(command, ports, &certificates);
    })
}
