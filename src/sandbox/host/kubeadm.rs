//! Runs the real kubeadm for a control-plane host, one phase at a time and with no privileges.
//!
//! `kubeadm join` needs a routed interface, so a joining host gets its files from the phases of `init` too.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::process::Command;

use super::bootstrap::{Bootstrap, documents};
use super::component::Component;
use super::{Host, HostSpec};
use crate::client::{Client, items, text};
use crate::{files, network};

/// kubeadm refuses to advertise a loopback address, so it is given this address, which is then replaced in all the
/// files that kubeadm writes. The address is never dialled.
const PLACEHOLDER: &str = "198.18.0.1";
const CONFIG_DIR: &str = "/etc/kubernetes";
pub(super) const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/super-admin.conf";

pub(super) struct Kubeadm<'a> {
    pub host: &'a Host,
    pub spec: &'a HostSpec,
    pub bootstrap: &'a Bootstrap,
    /// The folder with the Kubernetes programs of the host's version.
    pub programs: PathBuf,
}

impl Kubeadm<'_> {
    /// Writes the host's certificates, kubeconfigs and static Pod manifests.
    pub async fn configure(&self, cluster: &Value) -> Result<()> {
        ensure!(cluster["etcd"]["external"].is_null(), "the sandbox cannot use an external etcd");
        network::loopback(text(&cluster["controlPlaneEndpoint"]))?;
        let address = self.spec.sockets.address();
        let mut local = cluster.clone();
        let certificates = cluster["certificatesDir"].as_str().unwrap_or("/etc/kubernetes/pki");
        local["certificatesDir"] = json!(self.host.rooted(certificates));
        let add_address =
            |names: &mut Value| *names = items(names).cloned().chain([json!(address)]).collect();
        add_address(&mut local["apiServer"]["certSANs"]);
        add_address(&mut local["etcd"]["local"]["serverCertSANs"]);
        add_address(&mut local["etcd"]["local"]["peerCertSANs"]);
        let config = self.write_config("kubeadm-local.yaml", &local)?;

        let config_dir = self.host.rooted(CONFIG_DIR);
        let kubeconfigs = ["admin", "super-admin", "kubelet", "controller-manager", "scheduler"]
            .map(|name| config_dir.join(format!("{name}.conf")));
        self.phase(&config, &["certs", "all"]).await?;
        // kubeadm would reject the edited kubeconfigs that an interrupted run may have left.
        kubeconfigs.iter().try_for_each(|path| files::remove(path))?;
        self.phase(&config, &["kubeconfig", "all", &format!("--kubeconfig-dir={}", config_dir.display())])
            .await?;
        // Only a dry run can be told where to put the manifests.
        self.phase(&config, &["control-plane", "all", "--dry-run"]).await?;
        self.phase(&config, &["etcd", "local", "--dry-run"]).await?;
        let manifests = Component::ALL.map(|component| self.manifest_path(component));
        // kubeadm puts in only the signing CA. A real host gets the others from `cluster-info`, and from its bootstrap commands.
        let bundle = BASE64_STANDARD.encode(files::read(&self.host.rooted(certificates).join("ca.crt"))?);
        for path in &kubeconfigs {
            let mut kubeconfig = documents(&files::read(path)?)?.pop().unwrap_or_default();
            kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"] = json!(bundle);
            files::write_json(path, &kubeconfig)?;
        }
        for path in kubeconfigs.into_iter().chain(manifests) {
            files::write(&path, files::read(&path)?.replace(PLACEHOLDER, &address))?;
        }
        Ok(())
    }

    /// Uploads what joining machines need to the new cluster, and installs the add-ons. kubeadm 1.33 waits here for the
    /// Node.
    pub async fn publish(&self, cluster: &Value, admin: &Client) -> Result<()> {
        // kubeadm does not create this binding when it is given a kubeconfig.
        let (rbac, admins) = ("rbac.authorization.k8s.io", "kubeadm:cluster-admins");
        let binding = json!({
            "apiVersion": format!("{rbac}/v1"),
            "kind": "ClusterRoleBinding",
            "metadata": {"name": admins},
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"apiGroup": rbac, "kind": "Group", "name": admins}],
        });
        let path = format!("/apis/{rbac}/v1/clusterrolebindings/{admins}");
        admin.apply(&path, &binding).await.context("cannot authorize the administrators")?;

        let config = self.write_config("kubeadm-shared.yaml", cluster)?;
        let kubeconfig = format!("--kubeconfig={}", self.host.rooted(ADMIN_KUBECONFIG).display());
        self.phase(&config, &["bootstrap-token", "--skip-token-print", &kubeconfig]).await?;
        self.phase(&config, &["upload-config", "all", &kubeconfig]).await?;
        for addon in addons(&self.bootstrap.node, cluster) {
            self.phase(&config, &["addon", addon, &kubeconfig]).await?;
        }
        Ok(())
    }

    /// A component's static Pod.
    pub fn manifest(&self, component: Component) -> Result<Value> {
        let pod = documents(&files::read(&self.manifest_path(component))?)?.pop();
        pod.filter(Value::is_object).with_context(|| format!("the manifest of {} is empty", component.name()))
    }

    /// The flags in a component's static Pod manifest, with their paths moved to this host.
    pub fn flags(&self, component: Component) -> Result<Flags> {
        let pod = self.manifest(component)?;
        let rooted = |flag: &str| match flag.split_once('=') {
            Some((name, path))
                if path.starts_with('/') && !Path::new(path).starts_with(self.host.rooted("/")) =>
            {
                format!("{name}={}", self.host.rooted(path).display())
            }
            _ => flag.to_owned(),
        };
        Ok(Flags(items(&pod["spec"]["containers"][0]["command"]).skip(1).map(text).map(rooted).collect()))
    }

    fn manifest_path(&self, component: Component) -> PathBuf {
        self.manifests().join(format!("{}.yaml", component.name()))
    }

    fn manifests(&self) -> PathBuf {
        self.host.rooted(CONFIG_DIR).join("manifests")
    }

    fn write_config(&self, name: &str, cluster: &Value) -> Result<PathBuf> {
        let node = &self.bootstrap.node;
        let mut init = if node["kind"] == "InitConfiguration" {
            node.clone()
        } else {
            json!({"apiVersion": cluster["apiVersion"], "kind": "InitConfiguration", "patches": node["patches"]})
        };
        init["localAPIEndpoint"] =
            json!({"advertiseAddress": PLACEHOLDER, "bindPort": self.spec.sockets.api_server.port()});
        // With no socket or no version, kubeadm would search this computer and the internet for them.
        init["nodeRegistration"] =
            json!({"name": self.bootstrap.node_name(&self.spec.name), "criSocket": "unix:///simulated.sock"});
        let mut cluster = cluster.clone();
        cluster["kubernetesVersion"] = json!(self.spec.version);
        if let Some(patches) = node["patches"]["directory"].as_str() {
            init["patches"]["directory"] = json!(self.host.rooted(patches));
        }
        let path = self.host.dir.join(name);
        files::write(&path, format!("---\n{cluster}\n---\n{init}\n"))?;
        Ok(path)
    }

    async fn phase(&self, config: &Path, arguments: &[&str]) -> Result<()> {
        let output = Command::new(self.programs.join("kubeadm"))
            .args(["init", "phase"])
            .args(arguments)
            .arg("--config")
            .arg(config)
            .env("KUBEADM_INIT_DRYRUN_DIR", self.manifests())
            .stdin(Stdio::null())
            .output()
            .await
            .context("cannot run kubeadm")?;
        // Keep only the error. The warnings before it have timestamps, so they would make the message differ on every
        // attempt.
        let stderr = String::from_utf8_lossy(&output.stderr);
        let stderr = stderr.split_once("error: ").map_or(&*stderr, |(_, cause)| cause);
        let stderr = stderr.split("To see the stack trace").next().unwrap_or_default().trim();
        ensure!(output.status.success(), "kubeadm's phase {} failed: {stderr}", arguments[0]);
        Ok(())
    }
}

/// The add-ons that `kubeadm init` would install. A phase that is run by name ignores `skipPhases`.
fn addons(init: &Value, cluster: &Value) -> Vec<&'static str> {
    let is_enabled = |(addon, section): &(&str, &str)| {
        let skips = |phase: &str| phase == "addon" || phase.strip_prefix("addon/") == Some(addon);
        cluster[section]["disabled"] != true && !items(&init["skipPhases"]).map(text).any(skips)
    };
    [("coredns", "dns"), ("kube-proxy", "proxy")]
        .into_iter()
        .filter(is_enabled)
        .map(|(addon, _)| addon)
        .collect()
}

/// Command-line flags of the form `--name=value`.
pub(super) struct Flags(pub Vec<String>);

impl Flags {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rev().find_map(|flag| flag.strip_prefix(&format!("--{name}=")))
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.retain(|flag| !flag.starts_with(&format!("--{name}=")));
        self
    }

    pub fn with(self, name: &str, value: impl std::fmt::Display) -> Self {
        let mut flags = self.without(name);
        flags.0.push(format!("--{name}={value}"));
        flags
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_addon_is_installed_unless_it_is_skipped_or_disabled() {
        for (skipped, cluster, expected) in [
            (json!(null), json!({}), &["coredns", "kube-proxy"][..]),
            (json!(["preflight", "addon/kube-proxy"]), json!({}), &["coredns"]),
            (json!(null), json!({"dns": {"disabled": true}}), &["kube-proxy"]),
            (json!(["addon"]), json!({}), &[]),
        ] {
            assert_eq!(addons(&json!({"skipPhases": skipped}), &cluster), expected, "{skipped} {cluster}");
        }
    }
}
