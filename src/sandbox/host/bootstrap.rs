//! Reads bootstrap data as cloud-init would: the files that it writes, and the kubeadm configuration among them.
//!
//! The data contains private keys, so no error quotes it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::client::{items, text};

const INIT_CONFIG: &str = "/run/kubeadm/kubeadm.yaml";
const JOIN_CONFIG: &str = "/run/kubeadm/kubeadm-join-config.yaml";

pub(super) struct Bootstrap {
    /// The contents of the files to write, by their paths on the machine.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The InitConfiguration or the JoinConfiguration.
    pub node: Value,
    pub role: KubeadmRole,
}

#[derive(Debug, PartialEq)]
pub(super) enum KubeadmRole {
    /// The first control-plane machine, which initializes the cluster from this ClusterConfiguration.
    Init(Value),
    /// A control-plane machine that joins an existing cluster.
    ControlPlane,
    Worker,
}

impl Bootstrap {
    pub fn parse(data: &str, hostname: &str, address: &str) -> Result<Self> {
        let config = documents(&expand_template(data, hostname, address))
            .context("the bootstrap data is not cloud-config")?;
        let mut files: BTreeMap<String, Vec<u8>> = BTreeMap::new();
        for file in config.iter().flat_map(|config| items(&config["write_files"])) {
            let path = text(&file["path"]);
            let content = decode(file).with_context(|| format!("cannot write {path}"))?;
            let written = files.entry(path.to_owned()).or_default();
            if file["append"] != true {
                written.clear();
            }
            written.extend(content);
        }

        let kubeadm = |path: &str, kind: &str| -> Result<Value> {
            let content = files.get(path).context("the bootstrap data has no kubeadm configuration")?;
            let all = documents(&String::from_utf8_lossy(content))
                .with_context(|| format!("cannot read {path}"))?;
            all.into_iter().find(|one| one["kind"] == kind).with_context(|| format!("{path} has no {kind}"))
        };
        let (node, role) = if files.contains_key(INIT_CONFIG) {
            (
                kubeadm(INIT_CONFIG, "InitConfiguration")?,
                KubeadmRole::Init(kubeadm(INIT_CONFIG, "ClusterConfiguration")?),
            )
        } else {
            let join = kubeadm(JOIN_CONFIG, "JoinConfiguration")?;
            let role =
                if join["controlPlane"].is_null() { KubeadmRole::Worker } else { KubeadmRole::ControlPlane };
            (join, role)
        };
        Ok(Self { files, node, role })
    }

    pub fn node_name<'a>(&'a self, hostname: &'a str) -> &'a str {
        self.node["nodeRegistration"]["name"].as_str().filter(|name| !name.is_empty()).unwrap_or(hostname)
    }

    /// The values of one of the kubelet's flags. They are a list in kubeadm's v1beta4, and a map before it.
    pub fn kubelet_flag(&self, name: &str) -> Vec<&str> {
        let flags = &self.node["nodeRegistration"]["kubeletExtraArgs"];
        let listed = items(flags).filter(|flag| flag["name"] == name).map(|flag| text(&flag["value"]));
        listed.chain(flags[name].as_str()).collect()
    }
}

/// The documents of a YAML stream.
pub(super) fn documents(yaml: &str) -> Result<Vec<Value>> {
    serde_saphyr::from_multiple(yaml.trim_start_matches('\u{feff}'))
        .map_err(|_| anyhow!("it is not valid YAML"))
}

/// Expands the few Jinja expressions that bootstrap templates use to name a machine. Any other expression stays as it
/// is.
fn expand_template(template: &str, hostname: &str, address: &str) -> String {
    let mut pieces = template.split("{{");
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let known = piece.split_once("}}").and_then(|(expression, rest)| {
            let value = match expression.trim().rsplit('.').next()? {
                "local_hostname" | "hostname" | "instance_id" => hostname,
                "local_ipv4" => address,
                "''" => "",
                _ => return None,
            };
            Some([value, rest])
        });
        filled.extend(known.unwrap_or(["{{", piece]));
    }
    filled
}

fn decode(file: &Value) -> Result<Vec<u8>> {
    let content = text(&file["content"]);
    match text(&file["encoding"]) {
        "" | "text/plain" => Ok(content.into()),
        "b64" | "base64" => BASE64_STANDARD
            .decode(content.split_whitespace().collect::<String>())
            .ok()
            .context("it is not base64"),
        other => bail!("the sandbox cannot decode {other}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORKER: &str = "## template: jinja
#cloud-config
write_files:
- {path: /etc/a, content: 'one '}
- {path: /etc/a, append: true, encoding: base64, content: dHdv}
- {path: /etc/b, content: '{{ ds.meta_data.local_ipv4 }} {{ .Values.x }}'}
- path: /run/kubeadm/kubeadm-join-config.yaml
  content: |
    ---
    ---
    kind: JoinConfiguration
    nodeRegistration:
      name: 'node-{{ ds.meta_data.local_hostname }}'
      kubeletExtraArgs: [{name: node-labels, value: a=b}, {name: v, value: '2'}]
";

    fn parse(data: &str) -> Result<Bootstrap> {
        Bootstrap::parse(data, "m", "127.64.0.1")
    }

    #[test]
    fn files_and_node_settings_are_read_also_from_windows() {
        for data in [WORKER.to_owned(), format!("\u{feff}{}", WORKER.replace('\n', "\r\n"))] {
            let bootstrap = parse(&data).unwrap();
            assert_eq!(bootstrap.role, KubeadmRole::Worker);
            assert_eq!(bootstrap.node_name("m"), "node-m");
            assert_eq!(bootstrap.kubelet_flag("node-labels"), ["a=b"]);
            assert_eq!(bootstrap.files["/etc/a"], b"one two");
            assert_eq!(bootstrap.files["/etc/b"], b"127.64.0.1 {{ .Values.x }}");
        }
    }

    #[test]
    fn an_empty_control_plane_section_makes_a_control_plane_machine() {
        assert_eq!(
            parse(&format!("{WORKER}    controlPlane: {{}}\n")).unwrap().role,
            KubeadmRole::ControlPlane
        );
    }

    #[test]
    fn kubelet_flags_may_be_a_map() {
        let data =
            WORKER.replace("[{name: node-labels, value: a=b}, {name: v, value: '2'}]", "{node-labels: a=b}");
        assert_eq!(parse(&data).unwrap().kubelet_flag("node-labels"), ["a=b"]);
    }

    #[test]
    fn unusable_data_is_refused_without_quoting_it() {
        for (data, error) in [
            ("key: [hunter2", "the bootstrap data is not cloud-config: it is not valid YAML"),
            ("#!/bin/sh\necho hunter2", "the bootstrap data has no kubeadm configuration"),
            (&WORKER.replace("dHdv", "hunter2!"), "cannot write /etc/a: it is not base64"),
            (&WORKER.replace("base64", "gzip"), "cannot write /etc/a: the sandbox cannot decode gzip"),
        ] {
            assert_eq!(format!("{:#}", parse(data).err().unwrap()), error);
        }
    }
}
