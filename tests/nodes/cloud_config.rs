//! The part of cloud-init that these machines need. A key that it does not know fails the test.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CloudConfig {
    write_files: Vec<File>,
    runcmd: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    path: String,
    content: String,
    owner: Option<String>,
    permissions: Option<String>,
}

/// Writes the files to the disk, and the commands to the script that the machine runs once it is up.
pub fn apply(data: &str, hostname: &str, disk: &Path) {
    let data =
        data.strip_prefix("## template: jinja\n#cloud-config\n").expect("cloud-init needs these two lines");
    let config: CloudConfig =
        serde_saphyr::from_str(&data.replace("{{ ds.meta_data.local_hostname }}", hostname)).unwrap();
    let write = |path: &str, content: &str, permissions: &str| {
        let path = disk.join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // One that exists is a link to every other machine's.
        assert!(!path.exists(), "{} is part of the system", path.display());
        fs::write(&path, content).unwrap();
        fs::set_permissions(path, Permissions::from_mode(u32::from_str_radix(permissions, 8).unwrap()))
            .unwrap();
    };
    for File { path, content, owner, permissions } in &config.write_files {
        assert!(owner.as_ref().is_none_or(|owner| owner == "root:root"), "{path} is for another user");
        write(path, content, permissions.as_deref().unwrap_or("0644"));
    }
    write("/var/lib/cloud/runcmd", &config.runcmd.join("\n"), "0700");
}
