//! Gives kube-controller-manager a signing certificate of its own when the cluster's CA is a bundle.
//!
//! kubeadm configures kube-controller-manager to sign with `ca.crt`, but kube-controller-manager refuses to start
//! unless that file has exactly one certificate.

use serde_json::{Value, json};

/// The name of the file with the signing certificate. It is in the same folder as `ca.crt`.
pub const FILE: &str = "capstan-ca-signer.crt";
const FLAG: &str = "cluster-signing-cert-file";

/// Edits a v1beta3 or v1beta4 ClusterConfiguration. If the CA is a bundle, this adds the flag that points
/// kube-controller-manager at [`FILE`]. Otherwise it removes that flag. A value that the user gave the flag is never
/// changed.
pub fn set_flag(configuration: &mut Value, is_bundle: bool) {
    let folder = configuration["certificatesDir"].as_str().unwrap_or("/etc/kubernetes/pki");
    let path = format!("{}/{FILE}", folder.trim_end_matches('/'));
    let flags = &configuration["controllerManager"]["extraArgs"];
    let change = if configuration["apiVersion"] == "kubeadm.k8s.io/v1beta3" {
        match flags.get(FLAG) {
            None if is_bundle => json!({FLAG: path}),
            Some(given) if !is_bundle && *given == path => json!({FLAG: null}),
            _ => return,
        }
    } else {
        let mut list = flags.as_array().cloned().unwrap_or_default();
        match list.iter().position(|flag| flag["name"] == FLAG) {
            None if is_bundle => list.push(json!({"name": FLAG, "value": path})),
            Some(index) if !is_bundle && list[index]["value"] == path => drop(list.remove(index)),
            _ => return,
        }
        list.into()
    };
    json_patch::merge(configuration, &json!({"controllerManager": {"extraArgs": change}}));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flag_comes_and_goes_with_the_bundle_and_never_replaces_a_users_own() {
        let path = format!("/pki/{FILE}");
        let listed = |name: &str, value: &str| json!({"name": name, "value": value});
        for (version, before, after) in [
            ("v1beta3", json!({"v": "2"}), json!({"v": "2", FLAG: path})),
            ("v1beta3", json!({FLAG: "/own"}), json!({FLAG: "/own"})),
            ("v1beta4", json!([listed("v", "2")]), json!([listed("v", "2"), listed(FLAG, &path)])),
            ("v1beta4", json!([listed(FLAG, "")]), json!([listed(FLAG, "")])),
        ] {
            let mut configuration = json!({
                "apiVersion": format!("kubeadm.k8s.io/{version}"),
                "certificatesDir": "/pki/",
                "controllerManager": {"extraArgs": before},
            });
            for (is_bundle, expected) in [(false, &before), (true, &after), (true, &after), (false, &before)]
            {
                set_flag(&mut configuration, is_bundle);
                assert_eq!(configuration["controllerManager"]["extraArgs"], *expected);
            }
        }
    }
}
