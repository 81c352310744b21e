//! Accounts, time, disks and mounts, in Ignition's terms.

use capstan_api::bootstrap::{Disk, DiskSetup, File, Filesystem, KubeadmConfigSpec, Ntp, User};
use serde_json::{Value, json};

use super::{Error, INSTALL_SECTION, Input, without_empty_fields};
use crate::files::owned_by_root;
use crate::users::{password, sudo_rule};

pub fn users(input: &Input) -> Result<Vec<Value>, Error> {
    let entry = |user: &User| {
        let groups = user.groups.iter().flat_map(|list| list.split(',')).map(str::trim);
        Ok(without_empty_fields(json!({
            "name": user.name,
            "passwordHash": password(user, input)?,
            "gecos": user.gecos,
            "groups": groups.filter(|group| !group.is_empty()).collect::<Vec<_>>(),
            "homeDir": user.home_dir,
            "shell": user.shell,
            "primaryGroup": user.primary_group,
            "sshAuthorizedKeys": user.ssh_authorized_keys.iter().map(|key| key.trim()).collect::<Vec<_>>(),
        })))
    };
    input.spec.users.iter().map(entry).collect()
}

/// The files that grant sudo and password login, for which Ignition has no settings.
pub fn access_files(users: &[User]) -> Vec<File> {
    let sudoer = |user: &User| {
        let (name, rule) = (&user.name, sudo_rule(user)?.trim_end());
        // sudo skips a file whose name has a dot or ends with a tilde.
        let file_name = name.replace('.', "%2E").replace('~', "%7E");
        Some(owned_by_root(&format!("/etc/sudoers.d/{file_name}"), "0600", &format!("{name} {rule}\n")))
    };
    let mut files: Vec<File> = users.iter().filter_map(sudoer).collect();
    let unlocked = users.iter().filter(|user| user.lock_password == Some(false));
    let names = unlocked.map(|user| user.name.as_str()).collect::<Vec<_>>().join(",");
    if !names.is_empty() {
        // This file replaces the host's sshd_config, so it repeats Flatcar's defaults.
        let settings = format!(
            "ClientAliveInterval 180\nPrintLastLog no\nPrintMotd no\nSubsystem sftp internal-sftp\nUseDNS no\n\
             UsePAM yes\n\nMatch User {names}\n  PasswordAuthentication yes\n"
        );
        files.push(owned_by_root("/etc/ssh/sshd_config", "0600", &settings));
    }
    files
}

pub fn ntp_file(ntp: &Ntp) -> Option<File> {
    let servers: String = ntp.servers.iter().map(|server| format!("server {server}\n")).collect();
    let access =
        "restrict default kod limited nomodify nopeer noquery notrap\nrestrict 127.0.0.1\nrestrict [::1]\n";
    (ntp.enabled == Some(true) && !servers.is_empty())
        .then(|| owned_by_root("/etc/ntp.conf", "0644", &format!("{servers}{access}")))
}

pub fn disks(setup: &DiskSetup) -> Vec<Value> {
    let entry = |disk: &Disk| {
        // A partition with no settings fills the disk.
        let partitions = (disk.layout == Some(true)).then(|| json!([{}]));
        without_empty_fields(
            json!({"device": disk.device, "wipeTable": disk.overwrite, "partitions": partitions}),
        )
    };
    setup.partitions.iter().map(entry).collect()
}

pub fn filesystems(setup: &DiskSetup) -> Vec<Value> {
    let entry = |filesystem: &Filesystem| {
        let mount = without_empty_fields(json!({
            "device": filesystem.device,
            "format": filesystem.filesystem,
            "label": filesystem.label,
            "wipeFilesystem": filesystem.overwrite,
            "options": filesystem.extra_opts,
        }));
        without_empty_fields(json!({"name": filesystem.label, "mount": mount}))
    };
    setup.filesystems.iter().map(entry).collect()
}

pub fn units(spec: &KubeadmConfigSpec) -> Vec<Value> {
    let ntp = (spec.ntp.enabled == Some(true)).then(|| json!({"name": "ntpd.service", "enabled": true}));
    // No mount is dropped here, because a spec with an invalid one has been refused.
    let mounts = spec.mounts.iter().filter_map(|fields| mount_unit(fields, &spec.disk_setup).ok());
    ntp.into_iter().chain(mounts).collect()
}

/// The systemd mount unit for one entry of `spec.mounts`.
pub fn mount_unit(fields: &[String], setup: &DiskSetup) -> Result<Value, &'static str> {
    let [label, folder, options @ ..] = fields else {
        return Err("must be a file system's label, a folder, and then any mount options");
    };
    let filesystem = setup.filesystems.iter().rfind(|filesystem| filesystem.label.as_ref() == Some(label));
    let device = &filesystem.ok_or("must start with the label of one of diskSetup.filesystems")?.device;
    let segments: Vec<&str> = folder.split('/').filter(|segment| !segment.is_empty()).collect();
    if !folder.starts_with('/')
        || segments.is_empty()
        || segments.iter().any(|segment| [".", ".."].contains(segment))
    {
        return Err("must have the full path of a folder in second place");
    }
    if fields.iter().chain([device]).any(|field| field.contains(char::is_control) || field.ends_with('\\')) {
        return Err("must have no control character, and no field that ends in a backslash");
    }
    let (folder, options) = (segments.join("/"), options.join(","));
    let settings = format!(
        "[Unit]\nDescription={label}\n\n[Mount]\nWhat={device}\nWhere=/{folder}\nOptions={options}\n"
    );
    let contents = format!("{}\n{INSTALL_SECTION}", settings.replace('%', "%%"));
    Ok(json!({"name": format!("{}.mount", unit_name(&folder)), "enabled": true, "contents": contents}))
}

/// Escapes a folder as `systemd-escape --path` does. systemd refuses a mount unit with any other name.
fn unit_name(folder: &str) -> String {
    let escape = |(position, byte): (usize, u8)| match byte {
        b'/' => "-".to_owned(),
        b'.' if position > 0 => ".".to_owned(),
        _ if byte.is_ascii_alphanumeric() || b":_".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    folder.bytes().enumerate().map(escape).collect()
}
