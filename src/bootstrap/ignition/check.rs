//! Finds the settings of a spec that Ignition cannot apply. The webhook and the controller both use this one list.

use std::fmt;

use capstan_api::bootstrap::{ContentFormat, Encoding, Format, KubeadmConfigSpec, TableType};

use super::values::{self, Checked, require};
use super::{additional, host};

const UNSUPPORTED: &str = "cannot be used with format ignition: remove it";

/// One setting that Ignition cannot apply. The message never quotes a value.
#[derive(Debug, PartialEq)]
pub struct Fault {
    /// The field's dotted path, relative to the spec.
    pub field: &'static str,
    /// If `field` is a list: the index of the item, and the item's own field if the fault is in one.
    pub item: Option<(usize, Option<&'static str>)>,
    pub message: String,
    /// Whether the data can be generated anyway.
    pub is_warning: bool,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "spec.{}", self.field)?;
        match self.item {
            Some((position, Some(name))) => write!(f, "[{position}].{name}")?,
            Some((position, None)) => write!(f, "[{position}]")?,
            None => {}
        }
        write!(f, ": {}", self.message)
    }
}

#[derive(Default)]
struct Faults(Vec<Fault>);

impl Faults {
    fn error(&mut self, field: &'static str, message: impl Into<String>) {
        self.0.push(Fault { field, item: None, message: message.into(), is_warning: false });
    }

    fn warning(&mut self, field: &'static str, message: String) {
        self.0.push(Fault { field, item: None, message, is_warning: true });
    }

    /// Runs `checks` on each item of the list at `field`. Each result comes with the name of the item's field that was
    /// checked, or with `None` for the whole item.
    fn each<T, const N: usize>(
        &mut self,
        field: &'static str,
        items: &[T],
        checks: impl Fn(&T) -> [(Option<&'static str>, Checked); N],
    ) {
        for (position, item) in items.iter().enumerate() {
            for (name, checked) in checks(item) {
                if let Err(message) = checked {
                    let item = Some((position, name));
                    self.0.push(Fault { field, item, message: message.into(), is_warning: false });
                }
            }
        }
    }
}

pub fn faults(spec: &KubeadmConfigSpec) -> Vec<Fault> {
    let mut found = Faults::default();
    if spec.format == Some(Format::Ignition) {
        check_host_settings(spec, &mut found);
        check_disks(spec, &mut found);
        check_additional_config(spec, &mut found);
    } else if spec.ignition != Default::default() {
        found.error("format", "must be ignition for the ignition settings to apply: set it, or remove them");
    }
    found.0
}

fn check_host_settings(spec: &KubeadmConfigSpec, found: &mut Faults) {
    if !spec.boot_commands.is_empty() {
        found.error("bootCommands", UNSUPPORTED);
    }
    found.each("files", &spec.files, |file| {
        let is_compressed = matches!(file.encoding, Some(Encoding::Gzip | Encoding::GzipBase64));
        let is_encoded =
            file.encoding == Some(Encoding::Base64) && file.content_format != Some(ContentFormat::Template);
        let encoded = file.content.as_deref().filter(|_| is_encoded);
        [
            (Some("path"), values::path(&file.path)),
            (Some("encoding"), require(!is_compressed, "must be base64 or unset with format ignition")),
            (Some("permissions"), file.permissions.as_deref().map(values::mode).transpose().map(drop)),
            (Some("content"), encoded.map(values::base64).transpose().map(drop)),
        ]
    });
    found.each("users", &spec.users, |user| {
        [
            (Some("name"), values::word(&user.name)),
            (Some("inactive"), require(user.inactive != Some(true), UNSUPPORTED)),
        ]
    });
    found.each("ntp.servers", &spec.ntp.servers, |server| [(None, values::line(server))]);

    // These fields are also used as the paths of files.
    let configuration = &spec.cluster_configuration;
    let etcd = configuration.etcd.external.as_ref();
    let discovery = spec.join_configuration.discovery.file.as_ref().filter(|file| file.kube_config.is_some());
    for (field, path) in [
        ("clusterConfiguration.certificatesDir", configuration.certificates_dir.as_ref()),
        ("clusterConfiguration.etcd.external.caFile", etcd.map(|etcd| &etcd.ca_file)),
        ("clusterConfiguration.etcd.external.certFile", etcd.map(|etcd| &etcd.cert_file)),
        ("clusterConfiguration.etcd.external.keyFile", etcd.map(|etcd| &etcd.key_file)),
        ("joinConfiguration.discovery.file.kubeConfigPath", discovery.map(|file| &file.kube_config_path)),
    ] {
        if let Some(Err(problem)) = path.map(|path| values::path(path)) {
            found.error(field, problem);
        }
    }
}

fn check_disks(spec: &KubeadmConfigSpec, found: &mut Faults) {
    let setup = &spec.disk_setup;
    found.each("diskSetup.partitions", &setup.partitions, |disk| {
        let is_gpt = matches!(disk.table_type, None | Some(TableType::Gpt));
        let no_shares = "cannot be used with format ignition: list the partitions in additionalConfig";
        [
            (Some("device"), values::path(&disk.device)),
            (Some("tableType"), require(is_gpt, "must be gpt with format ignition")),
            (Some("diskLayout"), require(disk.disk_layout.is_empty(), no_shares)),
        ]
    });
    found.each("diskSetup.filesystems", &setup.filesystems, |filesystem| {
        let label = filesystem.label.as_deref().unwrap_or_default();
        [
            (Some("device"), values::path(&filesystem.device)),
            (Some("filesystem"), values::format(&filesystem.filesystem)),
            (Some("label"), values::label(label, &filesystem.filesystem)),
            (Some("partition"), require(filesystem.partition.is_none(), UNSUPPORTED)),
            (Some("replaceFS"), require(filesystem.replace_fs.is_none(), UNSUPPORTED)),
        ]
    });
    found.each("mounts", &spec.mounts, |fields| [(None, host::mount_unit(fields, setup).map(drop))]);
}

fn check_additional_config(spec: &KubeadmConfigSpec, found: &mut Faults) {
    const FIELD: &str = "ignition.containerLinuxConfig.additionalConfig";
    let settings = &spec.ignition.container_linux_config;
    match settings.additional_config.as_deref().map(additional::translate) {
        None => {}
        Some(Err(problem)) => found.error(FIELD, problem),
        Some(Ok(translation)) => {
            for key in translation.unknown_keys {
                let message = format!("{key} is not a known key, and has no effect: correct or remove it");
                if settings.strict == Some(true) {
                    found.error(FIELD, message);
                } else {
                    found.warning(FIELD, message);
                }
            }
        }
    }
}
