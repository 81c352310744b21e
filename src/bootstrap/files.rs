//! The files to write on the host, with their content filled in. They serialize as cloud-init's `write_files`.

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::bootstrap::{ContentFormat, Encoding, File};
use capstan_api::pki::SecretPurpose;
use capstan_gotemplate::{Dialect, Template};
use serde_json::json;

use crate::{BootstrapRole, Error, Input, MAX_SOURCE_BYTES, check_size, kubeadm, restore, signer, yaml};

pub fn owned_by_root(path: &str, permissions: &str, content: &str) -> File {
    File {
        path: path.to_owned(),
        owner: Some("root:root".to_owned()),
        permissions: Some(permissions.to_owned()),
        content: Some(content.to_owned()),
        ..Default::default()
    }
}

/// The files that both formats write: certificates, the script of a restore, the spec's files, and the discovery
/// kubeconfig. `config` is the path of kubeadm's configuration.
pub fn common_files(input: &Input, config: &str, write: yaml::Writer) -> Result<Vec<File>, Error> {
    let mut files = certificates(input);
    files.extend(input.restore.map(|it| owned_by_root(restore::SCRIPT_PATH, "0600", &it.script(config))));
    let mut total = 0;
    for file in &input.spec.files {
        let (text, encoding) = content(file, input)?;
        // Each template can produce a megabyte, so the size is checked here as well as when the data is complete.
        total += text.len();
        check_size(total, MAX_SOURCE_BYTES)?;
        files.push(File {
            content: Some(text),
            encoding,
            content_from: None,
            content_format: None,
            ..file.clone()
        });
    }
    if let Some(discovery) = &input.spec.join_configuration.discovery.file
        && let Some(kubeconfig) = &discovery.kube_config
        && input.role != BootstrapRole::Init
    {
        let content = write(&kubeadm::discovery_kubeconfig(kubeconfig)?);
        files.push(owned_by_root(&discovery.kube_config_path, "0640", &content));
    }
    Ok(files)
}

pub fn in_certificates_folder(input: &Input, name: &str) -> String {
    let folder =
        input.spec.cluster_configuration.certificates_dir.as_deref().unwrap_or("/etc/kubernetes/pki");
    format!("{}/{name}", folder.trim_end_matches('/'))
}

fn certificates(input: &Input) -> Vec<File> {
    let configuration = &input.spec.cluster_configuration;
    let within = |name: &str| in_certificates_folder(input, name);
    let mut files = Vec::new();
    for (purpose, pair) in input.certificates {
        let (certificate, key) = match (purpose, &configuration.etcd.external) {
            (SecretPurpose::ClusterCa, _) => (within("ca.crt"), Some(within("ca.key"))),
            (SecretPurpose::FrontProxyCa, _) => {
                (within("front-proxy-ca.crt"), Some(within("front-proxy-ca.key")))
            }
            (SecretPurpose::ServiceAccount, _) => (within("sa.pub"), Some(within("sa.key"))),
            (SecretPurpose::EtcdCa, None) => (within("etcd/ca.crt"), Some(within("etcd/ca.key"))),
            (SecretPurpose::EtcdCa, Some(etcd)) => (etcd.ca_file.clone(), None),
            (SecretPurpose::EtcdClient, Some(etcd)) => (etcd.cert_file.clone(), Some(etcd.key_file.clone())),
            (SecretPurpose::EtcdClient, None) => continue,
        };
        files.push(owned_by_root(&certificate, "0640", &pair.certificate));
        files.extend(key.map(|path| owned_by_root(&path, "0600", &pair.key)));
    }
    files.extend(
        input
            .signer_certificate()
            .map(|certificate| owned_by_root(&within(signer::FILE), "0640", &certificate)),
    );
    files
}

/// The file's final text and its encoding, after reading its Secret and rendering its template.
fn content(file: &File, input: &Input) -> Result<(String, Option<Encoding>), Error> {
    let invalid = |problem: &str| Error::Invalid(format!("File {} {problem}", file.path));
    let bytes = match (&file.content, &file.content_from) {
        (Some(_), Some(_)) => return Err(invalid("has both content and contentFrom")),
        (None, Some(source)) => input.read_secret(source)?,
        (content, None) => content.as_deref().unwrap_or_default().as_bytes(),
    };
    let is_template = file.content_format == Some(ContentFormat::Template);
    let Ok(text) = str::from_utf8(bytes) else {
        // YAML can hold only text, so binary content is encoded as base64.
        return match file.encoding {
            None if !is_template => Ok((BASE64_STANDARD.encode(bytes), Some(Encoding::Base64))),
            Some(Encoding::Gzip) if !is_template => {
                Ok((BASE64_STANDARD.encode(bytes), Some(Encoding::GzipBase64)))
            }
            _ => Err(invalid("must be text, but its Secret holds binary data")),
        };
    };
    let mut text = if is_template {
        let rendered = capstan_limits::blocking(|| render_template(text, input.control_plane_version));
        capstan_limits::check().map_err(|exceeded| invalid(&format!("cannot be rendered: {exceeded}")))?;
        rendered.map_err(|cause| match file.content_from {
            Some(_) => {
                invalid("has a template that fails; the cause is not shown, as it could quote the Secret")
            }
            None => invalid(&format!("has a template that fails: {cause}")),
        })?
    } else {
        text.to_owned()
    };
    // Manifests written for upstream rely on the final line break, especially with `append`.
    if file.encoding.is_none() && !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    Ok((text, file.encoding.clone()))
}

/// `.controlPlane` is absent when its version is unknown, so that a template can test for it.
fn render_template(text: &str, control_plane_version: Option<&str>) -> Result<String, String> {
    let data = match control_plane_version {
        Some(version) => {
            json!({"controlPlane": {"version": format!("v{}", version.trim_start_matches('v'))}})
        }
        None => json!({}),
    };
    Template::parse(text, Dialect::File)?.render(&data)
}
