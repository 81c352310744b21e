//! Renders Ignition data in version 2.3 of its specification, as Flatcar Container Linux reads it.
//!
//! Users' commands and drop-ins refer to the unit and the files that run kubeadm, so their names must not change.

mod additional;
mod check;
mod grammar;
mod host;
#[cfg(test)]
mod tests;
mod values;

use capstan_api::bootstrap::{Encoding, File};
use serde_json::{Value, json};

pub use self::check::{Fault, faults};
use crate::files::{self, owned_by_root};
use crate::{Error, Input, SUCCESS_PATH, commands, without_empty_fields, yaml};

pub const CONFIG_PATH: &str = "/etc/kubeadm.yml";
const SCRIPT_PATH: &str = "/etc/kubeadm.sh";

/// Renders the Ignition config. The spec must have no [`faults`] other than warnings.
pub(super) fn config(input: &Input) -> Result<String, Error> {
    let spec = input.spec;
    let mut files = host::access_files(&spec.users);
    files.extend(files::common_files(input, CONFIG_PATH, yaml::literal)?);
    files.push(owned_by_root(SCRIPT_PATH, "0700", &script(input)));
    files.push(owned_by_root(CONFIG_PATH, "0600", &input.kubeadm_file(yaml::literal)?));
    files.extend(host::ntp_file(&spec.ntp));

    let mut config = without_empty_fields(json!({
        "ignition": {"version": "2.3.0"},
        "passwd": without_empty_fields(json!({"users": host::users(input)?})),
        "storage": without_empty_fields(json!({
            "disks": host::disks(&spec.disk_setup),
            "filesystems": host::filesystems(&spec.disk_setup),
            "files": files.iter().map(file).collect::<Result<Vec<_>, _>>()?,
        })),
        "systemd": {"units": ([vec![kubeadm_unit()], host::units(spec)].concat())},
    }));
    if let Some(text) = &spec.ignition.container_linux_config.additional_config {
        append(&mut config, additional::translate(text).map_err(Error::Invalid)?.config);
    }
    Ok(config.to_string())
}

/// The unit that runs kubeadm. It starts on every boot until kubeadm has succeeded, when the script moves kubeadm's
/// configuration file away.
fn kubeadm_unit() -> Value {
    let contents = format!(
        "[Unit]\nDescription=kubeadm\nAfter=network.target\nConditionPathExists={CONFIG_PATH}\n\n\
         [Service]\nType=oneshot\nExecStart={SCRIPT_PATH}\n\n{INSTALL_SECTION}"
    );
    json!({"name": "kubeadm.service", "enabled": true, "contents": contents})
}

const INSTALL_SECTION: &str = "[Install]\nWantedBy=multi-user.target\n";

fn script(input: &Input) -> String {
    let kubeadm = [
        commands::kubeadm(input, CONFIG_PATH).join("\n"),
        "mkdir -p /run/cluster-api".to_owned(),
        format!("echo success > {SUCCESS_PATH}"),
        format!("mv {CONFIG_PATH} /tmp/"),
    ];
    let commands = [&input.spec.pre_kubeadm_commands[..], &kubeadm, &input.spec.post_kubeadm_commands];
    // The empty line keeps a command that ends in a backslash from continuing into the next command.
    let commands = commands.concat().join("\n\n").replace("\r\n", "\n");
    format!("#!/bin/bash\nset -e\n\n{commands}\n")
}

fn file(file: &File) -> Result<Value, Error> {
    let invalid = |problem: &str| Error::Invalid(format!("File {}: {problem}", file.path));
    let text = file.content.as_deref().unwrap_or_default();
    let bytes = match file.encoding {
        Some(Encoding::Base64) => values::base64(text).map_err(invalid)?,
        _ => text.as_bytes().to_vec(),
    };
    let mode = file.permissions.as_deref().map_or(Ok(values::FILE_MODE), values::mode).map_err(invalid)?;
    let mut owners = file.owner.as_deref().unwrap_or_default().split(':').map(str::trim);
    let (user, group) = (owners.next(), owners.next());
    let named = |name: Option<&str>| name.filter(|name| !name.is_empty()).map(|name| json!({"name": name}));
    Ok(without_empty_fields(json!({
        "filesystem": values::ROOT,
        "path": file.path,
        "user": named(user),
        "group": named(group),
        "mode": mode,
        "append": file.append,
        "contents": {"source": values::data_url(&bytes)},
    })))
}

/// Merges `more` into `base`. Lists are concatenated and not merged by name, because on the host the later of two
/// entries takes precedence.
fn append(base: &mut Value, more: Value) {
    match (base, more) {
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (Value::Object(fields), Value::Object(more)) => {
            for (name, value) in more {
                append(fields.entry(name).or_insert(Value::Null), value);
            }
        }
        (base, more) => *base = more,
    }
}
