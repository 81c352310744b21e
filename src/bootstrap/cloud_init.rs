//! Renders bootstrap data as a cloud-config for cloud-init.

use capstan_api::bootstrap::{Disk, DiskSetup, Filesystem, Partition, User};
use serde_json::{Map, Value, json};

use crate::users::{password, sudo_rule};
use crate::{
    BootstrapRole, Error, INIT_PATH, Input, JOIN_PATH, SUCCESS_PATH, commands, files, without_empty_fields,
    yaml,
};

pub fn config(input: &Input) -> Result<String, Error> {
    let spec = input.spec;
    let path = if input.role == BootstrapRole::Init { INIT_PATH } else { JOIN_PATH };
    let kubeadm_file = input.kubeadm_file(yaml::jinja_file)?;
    let mut files = files::common_files(input, path, yaml::jinja_file)?;
    files.push(files::owned_by_root(path, "0640", &kubeadm_file));
    // This creates the folder of `SUCCESS_PATH`. Writing a file is the only way that works on both Linux and Windows.
    files.push(files::owned_by_root("/run/cluster-api/placeholder", "0640", "Keeps this folder in place.\n"));

    let kubeadm = format!("{} && echo success > {SUCCESS_PATH}", commands::kubeadm(input, path).join(" && "));
    let commands = [&spec.pre_kubeadm_commands[..], &[kubeadm], &spec.post_kubeadm_commands].concat();

    let modules = without_empty_fields(json!({
        "bootcmd": spec.boot_commands,
        "write_files": files,
        "runcmd": commands,
        "users": users(input)?,
        "ntp": spec.ntp,
        "disk_setup": disks(&spec.disk_setup)?,
        "fs_setup": filesystems(&spec.disk_setup),
        "mounts": spec.mounts,
    }));
    Ok(format!("## template: jinja\n#cloud-config\n{}", yaml::cloud_config(&modules)))
}

fn users(input: &Input) -> Result<Vec<Value>, Error> {
    let entry = |user: &User| {
        Ok(without_empty_fields(json!({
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

fn disks(setup: &DiskSetup) -> Result<Map<String, Value>, Error> {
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
        Ok((disk.device.clone(), without_empty_fields(settings)))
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

fn filesystems(setup: &DiskSetup) -> Vec<Value> {
    let entry = |filesystem: &Filesystem| {
        without_empty_fields(json!({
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
