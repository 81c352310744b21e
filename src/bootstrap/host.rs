//! cloud-init's `users`, `disk_setup` and `fs_setup`.

use capstan_api::bootstrap::{Disk, DiskSetup, Filesystem, Partition, User};
use serde_json::{Map, Value, json};

use crate::{Error, Input, present};

pub fn password<'a>(user: &'a User, input: &'a Input) -> Result<Option<&'a str>, Error> {
    let invalid = |problem: &str| Error::Invalid(format!("User {} {problem}", user.name));
    let hash = match (&user.passwd, &user.passwd_from) {
        (Some(_), Some(_)) => return Err(invalid("has both passwd and passwdFrom")),
        (None, Some(source)) => Some(
            str::from_utf8(input.read(source)?).map_err(|_| invalid("has a password that is not text"))?,
        ),
        (hash, None) => hash.as_ref().map(|hash| hash.0.as_str()),
    };
    // A hash that was piped into its Secret ends with a line break.
    Ok(hash.map(str::trim))
}

/// `false` is cloud-init's way to say "no rule". As a string it would make the sudoers file invalid.
pub fn sudo_rule(user: &User) -> Option<&str> {
    user.sudo.as_deref().filter(|rule| !rule.eq_ignore_ascii_case("false"))
}

pub fn users(input: &Input) -> Result<Vec<Value>, Error> {
    let entry = |user: &User| {
        Ok(present(json!({
            "name": user.name,
            "passwd": password(user, input)?,
            "gecos": user.gecos,
            "groups": user.groups,
            "homedir": user.home_dir,
            "inactive": user.inactive,
            "lock_passwd": user.lock_password,
            "shell": user.shell,
            "primary_group": user.primary_group,
            "sudo": sudo_rule(user),
            "ssh_authorized_keys": user.ssh_authorized_keys,
        })))
    };
    input.spec.users.iter().map(entry).collect()
}

pub fn disks(setup: &DiskSetup) -> Result<Map<String, Value>, Error> {
    let entry = |disk: &Disk| {
        if disk.disk_layout.iter().map(|partition| i64::from(partition.percentage)).sum::<i64>() > 100 {
            return Err(Error::Invalid(format!(
                "The partitions of {} add up to over 100 percent",
                disk.device
            )));
        }
        let layout = match &disk.disk_layout[..] {
            [] => json!(disk.layout),
            partitions => partitions.iter().map(partition).collect(),
        };
        let settings = json!({"table_type": disk.table_type, "layout": layout, "overwrite": disk.overwrite});
        Ok((disk.device.clone(), present(settings)))
    };
    setup.partitions.iter().map(entry).collect()
}

fn partition(partition: &Partition) -> Value {
    let code = match partition.partition_type.as_deref() {
        None => return json!(partition.percentage),
        Some("Linux") => "83",
        Some("LinuxSwap") => "82",
        Some("LinuxExtended") => "85",
        Some("LinuxRAID") => "fd",
        Some("LVM") => "8e",
        Some("Fat32") => "0c",
        Some("NTFS") => "07",
        Some(guid) => guid,
    };
    json!([partition.percentage, code])
}

pub fn filesystems(setup: &DiskSetup) -> Vec<Value> {
    let entry = |filesystem: &Filesystem| {
        present(json!({
            "device": filesystem.device,
            "filesystem": filesystem.filesystem,
            "label": filesystem.label,
            "partition": filesystem.partition,
            "overwrite": filesystem.overwrite,
            "replace_fs": filesystem.replace_fs,
            "extra_opts": filesystem.extra_opts,
        }))
    };
    setup.filesystems.iter().map(entry).collect()
}
