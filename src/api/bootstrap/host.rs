//! What a host sets up besides kubeadm: files, accounts, time and disks.

use super::Sensitive;
use crate::api::schema::{choice, object};

object! {
    pub struct File {
        /// The full path on the host.
        required path: String [len(1, 512)],
        /// The user and group, such as root:root.
        owner: Option<String> [len(1, 256)],
        /// The mode in octal, such as 0640.
        permissions: Option<String> [len(1, 16)],
        encoding: Option<Encoding>,
        /// Adds to the file if it exists, in place of replacing it.
        append: Option<bool>,
        /// What to write.
        content: Option<String> [len(1, 10_240)],
        /// Where to get what to write, in place of content.
        content_from: Option<SecretSource>,
        content_format: Option<ContentFormat>,
    }

    pub struct SecretSource {
        required secret: SecretEntry,
    }

    /// An entry of a Secret in the same namespace.
    pub struct SecretEntry {
        /// The Secret's name.
        required name: String [len(1, 253)],
        /// The entry's key.
        required key: String [len(1, 256)],
    }

    pub struct User {
        /// The login name.
        required name: String [len(1, 256)],
        /// The full name, or another comment.
        gecos: Option<String> [len(1, 256)],
        /// Further groups, separated by commas.
        groups: Option<String> [len(1, 256)],
        /// The home folder.
        home_dir: Option<String> [len(1, 256)],
        /// Marks the account as inactive.
        inactive: Option<bool>,
        /// The login shell.
        shell: Option<String> [len(1, 256)],
        /// The hash of the password.
        passwd: Option<Sensitive> [len(1, 256)],
        /// Where to get that hash, in place of passwd.
        passwd_from: Option<SecretSource>,
        /// The primary group.
        primary_group: Option<String> [len(1, 256)],
        /// Whether logging in by password is refused, as it is by default.
        lock_password: Option<bool>,
        /// A sudoers rule, without the user's name.
        sudo: Option<String> [len(1, 256)],
        /// Public keys that may log in by SSH.
        ssh_authorized_keys: Vec<String> [strings(100, 2048), without("minItems")],
    }

    /// How the host keeps time.
    pub struct Ntp [non_empty] {
        /// Whether to set up an NTP client.
        enabled: Option<bool>,
        /// The servers to ask.
        servers: Vec<String> [strings(100, 512), without("minItems")],
    }

    /// Partitions and file systems to create.
    pub struct DiskSetup [non_empty] {
        /// The disks to partition.
        partitions: Vec<Disk> [max_items(100)],
        /// The file systems to make.
        filesystems: Vec<Filesystem> [max_items(100)],
    }

    pub struct Disk [rule(
        "[has(self.layout),has(self.diskLayout)].filter(x,x==true).size() == 1",
        "exactly one of the fields in [layout diskLayout] must be set",
    )] {
        /// The disk's device.
        required device: String [len(1, 256)],
        /// True makes one partition of the whole disk, and false makes none.
        layout: Option<bool>,
        /// The partitions to make, in place of layout.
        disk_layout: Vec<Partition> [items(1, 100)],
        /// Partitions the disk even if it is in use, which destroys its data.
        overwrite: Option<bool>,
        table_type: Option<TableType>,
    }

    pub struct Partition {
        /// Its share of the disk.
        required percentage: i32 [range(1, 100)],
        /// Linux, LinuxSwap, LinuxRAID, LVM, Fat32, NTFS, LinuxExtended, or a GPT type's GUID.
        partition_type: Option<String> [
            len(1, 36),
            rule(
                "self.matches('^(Linux|LinuxSwap|LinuxRAID|LVM|Fat32|NTFS|LinuxExtended|\
                 [0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12})$')",
                "partitionType must be one of Linux, LinuxSwap, LinuxRAID, LVM, Fat32, NTFS, LinuxExtended \
                 or a full GPT partition GUID",
            ),
        ],
    }

    pub struct Filesystem {
        /// The device to put it on.
        required device: String [len(1, 256)],
        /// Its type, such as ext4.
        required filesystem: String [len(1, 128)],
        /// Its label.
        label: Option<String> [len(1, 512)],
        /// Which partition: a number, auto, any or none.
        partition: Option<String> [len(1, 128)],
        /// Replaces any file system that is there, which destroys its data.
        overwrite: Option<bool>,
        /// A type of file system that may be replaced, when partition is auto or any.
        replace_fs as "replaceFS": Option<String> [len(1, 128)],
        /// More arguments for mkfs.
        extra_opts: Vec<String> [strings(100, 256), without("minItems")],
    }
}

choice! {
    /// How the content is encoded. The host decodes it.
    pub enum Encoding { Base64 = "base64", Gzip = "gzip", GzipBase64 = "gzip+base64" }

    /// Raw, the default, leaves the content as it is. Template runs it as a Go template that can read
    /// .controlPlane.version.
    pub enum ContentFormat { Raw, Template }

    /// The kind of partition table. The default is mbr.
    pub enum TableType { Mbr = "mbr", Gpt = "gpt" }
}
