//! The shell commands that run kubeadm. Both formats must stop at the first of them that fails.

use serde_json::{Value, json};

use crate::{BootstrapRole, Input, files, restore};

/// The phase of `kubeadm join` that writes `admin.conf`.
pub(crate) const KUBECONFIG_PHASE: &str = "control-plane-prepare/kubeconfig";

/// `config` is the path of kubeadm's configuration.
pub(crate) fn kubeadm(input: &Input, config: &str) -> Vec<String> {
    let mut commands = Vec::new();
    if input.restore.is_some() {
        // Without the snapshot, kubeadm would start an empty cluster that every kubelet trusts.
        commands.push(format!("sh {}", restore::SCRIPT_PATH));
    }
    if edits_admin_kubeconfig(input) {
        let bundle = quote(&files::in_certificates_folder(input, "ca.crt"));
        commands.push(format!("kubeadm join phase {} --config {config}", KUBECONFIG_PHASE.replace('/', " ")));
        commands.push(format!(
            r#"sed -i "s|\(certificate-authority-data:\).*|\1 $(base64 -w 0 <{bundle})|" /etc/kubernetes/admin.conf"#
        ));
    }
    let verb = if input.role == BootstrapRole::Init { "init" } else { "join" };
    let verbosity = input.spec.verbosity.map(|level| format!(" --v {level}")).unwrap_or_default();
    commands.push(format!("kubeadm {verb} --config {config}{verbosity}"));
    commands
}

/// kubeadm puts only the signing CA into `admin.conf`, and then uses that file to reach the other API servers. While a CA is
/// being rotated, their certificates may come from the other CA.
pub(crate) fn edits_admin_kubeconfig(input: &Input) -> bool {
    input.is_rotating && input.role == BootstrapRole::JoinControlPlane && input.signer_certificate().is_some()
}

/// The text as one word of a shell command.
pub(crate) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Adds an item to a list in kubeadm's configuration. The list may be null.
pub(crate) fn add_to_list(list: &mut Value, item: &str) {
    let others = list.as_array().into_iter().flatten().filter(|other| *other != item).cloned();
    *list = others.chain([json!(item)]).collect();
}
