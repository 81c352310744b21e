//! The credentials that a rotation must make useless, and the checks that it has.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki;

use super::{management, output};

pub struct OldCredentials {
    /// The file that always has the cluster's present kubeconfig.
    present: PathBuf,
    ca: String,
    kubeconfig: PathBuf,
    token: String,
}

fn kubectl(kubeconfig: &Path, arguments: &str) -> Command {
    let mut kubectl = Command::new(management().bin_dir.join("kubectl"));
    kubectl
        .env("KUBECONFIG", kubeconfig)
        .env("KUBECACHEDIR", kubeconfig.with_extension("cache"))
        .args(arguments.split(' '));
    kubectl
}

impl OldCredentials {
    pub fn save(present: &Path) -> Self {
        let kubeconfig = present.with_extension("old");
        fs::copy(present, &kubeconfig).unwrap();
        let token = output(&mut kubectl(present, "create token default --duration=24h")).trim().to_owned();
        let ca = pki::kubeconfig_authorities(&fs::read(present).unwrap()).unwrap();
        let saved = Self { present: present.to_owned(), ca, kubeconfig, token };
        assert_eq!(saved.are_accepted(), [true; 2]);
        saved
    }

    /// For the client certificate and the ServiceAccount's token. The server is verified with the present CAs.
    pub fn are_accepted(&self) -> [bool; 2] {
        let present = fs::read(&self.present).unwrap();
        let [old, new] =
            [&self.ca, &pki::kubeconfig_authorities(&present).unwrap()].map(|it| BASE64_STANDARD.encode(it));
        let with_certificate = fs::read_to_string(&self.kubeconfig).unwrap().replace(&old, &new);
        let lines = with_certificate.lines().filter(|line| !line.contains("client-key-data"));
        let with_token = lines.map(|line| match line.split_once("client-certificate-data") {
            Some((indent, _)) => format!("{indent}token: {}\n", self.token),
            None => format!("{line}\n"),
        });
        [String::from_iter(with_token), with_certificate.clone()].map(|text| {
            let file = self.present.with_extension("trial");
            fs::write(&file, text).unwrap();
            let result = kubectl(&file, "get --raw /apis").output().unwrap();
            let error = String::from_utf8_lossy(&result.stderr);
            assert!(result.status.success() || error.contains("logged in"), "{error}");
            result.status.success()
        })
    }

    /// Whether joining hosts, Pods and aggregated API servers are told to trust the old CA.
    pub fn is_ca_published(&self) -> [bool; 3] {
        let read =
            |arguments: &str| output(&mut kubectl(&self.present, &format!("get configmap {arguments}")));
        let to_hosts = read("cluster-info -n kube-public -o=jsonpath={.data.kubeconfig}");
        [
            pki::kubeconfig_authorities(to_hosts.as_bytes()).unwrap(),
            read(r"kube-root-ca.crt -o=jsonpath={.data.ca\.crt}"),
            read("extension-apiserver-authentication -n kube-system -o=jsonpath={.data.client-ca-file}"),
        ]
        .map(|bundle| bundle.contains(self.ca.trim()))
    }
}
