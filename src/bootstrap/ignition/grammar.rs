//! The grammar of a Container Linux Config, as a table.
//!
//! Ignition has the same keys in camel case, except where the function of a [`Shape::Record`] changes them.

use Shape::{Checked, Flag, List, Number, Parsed, Record, Refused, Required, Text};
use serde_json::{Map, Value, json};

use super::values::{self, FILE_MODE, MAX_MODE, ROOT, ends_in, require};

pub type Fields = Map<String, Value>;

/// What a value must look like, and how it is translated.
pub enum Shape {
    Flag,
    /// A whole number from 0 to this maximum.
    Number(u32),
    Text,
    /// A string that the function must accept.
    Checked(fn(&str) -> values::Checked),
    /// A string that the function translates to another value.
    Parsed(fn(&str) -> values::Checked<Value>),
    List(&'static Shape),
    /// A mapping with these keys. The function runs last, to check or change the translated fields together.
    Record(&'static [(&'static str, Shape)], fn(&mut Fields) -> values::Checked),
    Required(&'static Shape),
    /// A key that is not supported. The text says what to use instead.
    Refused(&'static str),
}

const fn record(keys: &'static [(&'static str, Shape)]) -> Shape {
    Record(keys, |_| Ok(()))
}

const COUNT: Shape = Number(u32::MAX);
const TEXTS: Shape = List(&Text);
const NAME: Shape = Required(&Text);
const PATH: Shape = Required(&Checked(values::path));
const USE_UNITS: Shape = Refused("write its units under systemd.units");
const USE_FILE: Shape = Refused("write /etc/flatcar/update.conf under storage.files");
const OUTDATED: Shape = Refused("move its settings one level up");

pub const CONFIG: Shape = Record(
    &[
        ("version", Number(0)),
        ("ignition", IGNITION),
        ("storage", STORAGE),
        ("systemd", record(&[("units", List(&UNIT))])),
        ("networkd", record(&[("units", List(&NETWORK_UNIT))])),
        ("passwd", record(&[("users", List(&USER)), ("groups", List(&GROUP))])),
        ("docker", USE_UNITS),
        ("etcd", USE_UNITS),
        ("flannel", USE_UNITS),
        ("locksmith", USE_FILE),
        ("update", USE_FILE),
    ],
    |config| {
        config.remove("version");
        Ok(())
    },
);

const IGNITION: Shape = record(&[
    ("config", record(&[("append", List(&SOURCE)), ("replace", SOURCE)])),
    ("timeouts", record(&[("http_response_headers", COUNT), ("http_total", COUNT)])),
    ("security", record(&[("tls", record(&[("certificate_authorities", List(&SOURCE))]))])),
]);

const SOURCE: Shape = record(&[("source", Required(&Checked(values::url))), ("verification", VERIFICATION)]);

const VERIFICATION: Shape =
    Record(&[("hash", record(&[("function", NAME), ("sum", NAME)]))], |verification| {
        if let Some(hash) = verification.get_mut("hash") {
            let sum = hash["sum"].as_str().unwrap_or_default();
            require(
                hash["function"] == "sha512" && sum.len() == 128,
                "must have a sha512 sum of 128 digits",
            )?;
            *hash = format!("sha512-{sum}").into();
        }
        Ok(())
    });

const STORAGE: Shape = record(&[
    ("disks", List(&DISK)),
    ("raid", List(&RAID)),
    ("filesystems", List(&FILESYSTEM)),
    ("files", List(&FILE)),
    ("directories", List(&DIRECTORY)),
    ("links", List(&LINK)),
]);

const DISK: Shape =
    Record(&[("device", PATH), ("wipe_table", Flag), ("partitions", List(&PARTITION))], |disk| {
        let partitions = disk.get("partitions").and_then(Value::as_array).into_iter().flatten();
        let mut numbers: Vec<u64> = partitions.filter_map(|partition| partition["number"].as_u64()).collect();
        numbers.sort_unstable();
        // 0 stands for the next free number.
        let are_distinct = numbers.windows(2).all(|pair| pair[0] == 0 || pair[0] != pair[1]);
        require(are_distinct, "has two partitions with one number")
    });

const SIZE: Shape = Parsed(|text| values::mebibytes(text).map(Value::from));

const PARTITION: Shape = Record(
    &[
        ("label", Checked(|label| require(label.len() <= 36, "must be at most 36 bytes"))),
        ("number", COUNT),
        ("size", SIZE),
        ("start", SIZE),
        ("guid", Checked(values::guid)),
        ("type_guid", Parsed(partition_type)),
    ],
    |partition| {
        for name in ["size", "start"] {
            let size = partition.remove(name);
            partition.extend(size.map(|size| (format!("{name}MiB"), size)));
        }
        Ok(())
    },
);

fn partition_type(text: &str) -> values::Checked<Value> {
    let guid = match text {
        "linux_filesystem_data" => "0fc63daf-8483-4772-8e79-3d69d8477de4",
        "raid_containing_root" => "be9067b9-ea49-4f15-b4f6-f36f8c9e1818",
        "raid_partition" => "a19d880f-05fc-4d3b-a006-743f0f84911e",
        "swap_partition" => "0657fd6d-a4ab-43c4-84e5-0933c84b4f4f",
        guid => guid,
    };
    values::guid(guid).map(|()| guid.into())
}

const RAID: Shape = Record(
    &[
        ("name", NAME),
        ("level", Required(&Parsed(|level| Ok(level.into())))),
        ("devices", Required(&List(&PATH))),
        ("spares", COUNT),
        ("options", TEXTS),
    ],
    |raid| match raid.get("level").and_then(Value::as_str).unwrap_or_default() {
        "linear" | "stripe" | "raid0" | "0" => {
            require(raid.get("spares").is_none_or(|count| count == 0), "cannot have spares at this level")
        }
        "mirror" | "raid1" | "raid4" | "raid5" | "raid6" | "raid10" | "1" | "4" | "5" | "6" | "10" => Ok(()),
        _ => Err("must have the level linear, raid0, raid1, raid4, raid5, raid6 or raid10"),
    },
);

const FILESYSTEM: Shape =
    Record(&[("name", Text), ("mount", MOUNT), ("path", Checked(values::path))], |filesystem| {
        let has_one = filesystem.contains_key("mount") != filesystem.contains_key("path");
        require(has_one, "must have either mount or path")
    });

const MOUNT: Shape = Record(
    &[
        ("device", PATH),
        ("format", Required(&Checked(values::format))),
        ("wipe_filesystem", Flag),
        ("label", Text),
        ("uuid", Text),
        ("options", TEXTS),
        ("create", Refused("use wipe_filesystem and options")),
    ],
    |mount| values::label(text(mount, "label"), text(mount, "format")),
);

const OWNER: Shape = Record(&[("id", COUNT), ("name", Text)], |owner| {
    require(!owner.contains_key("id") || text(owner, "name").is_empty(), "has both id and name: remove one")
});

const FILE: Shape = Record(
    &[
        ("filesystem", Text),
        ("path", PATH),
        ("overwrite", Flag),
        ("user", OWNER),
        ("group", OWNER),
        ("mode", Number(MAX_MODE)),
        ("append", Flag),
        ("contents", CONTENTS),
    ],
    |file| {
        let is_on = |flag| file.get(flag) == Some(&Value::Bool(true));
        require(!(is_on("append") && is_on("overwrite")), "has both append and overwrite: remove one")?;
        file.entry("mode").or_insert(FILE_MODE.into());
        file.entry("contents").or_insert_with(|| json!({"source": values::data_url(&[])}));
        default_to_root_filesystem(file)
    },
);

const CONTENTS: Shape = Record(
    &[("inline", Text), ("remote", REMOTE), ("local", Refused("use inline, or the spec's files"))],
    |contents| {
        let inline = text(contents, "inline").to_owned();
        *contents = contents.get("remote").and_then(Value::as_object).cloned().unwrap_or_default();
        let url = contents.remove("url");
        require(url.is_none() || inline.is_empty(), "has both inline and remote: remove one")?;
        contents.insert("source".into(), url.unwrap_or_else(|| values::data_url(inline.as_bytes()).into()));
        Ok(())
    },
);

const REMOTE: Shape = record(&[
    ("url", Checked(values::url)),
    ("compression", Checked(|method| require(method == "gzip", "must be gzip"))),
    ("verification", VERIFICATION),
]);

const DIRECTORY: Shape = Record(
    &[
        ("filesystem", Text),
        ("path", PATH),
        ("overwrite", Flag),
        ("user", OWNER),
        ("group", OWNER),
        ("mode", Number(MAX_MODE)),
    ],
    |directory| {
        directory.entry("mode").or_insert(0o755.into());
        default_to_root_filesystem(directory)
    },
);

const LINK: Shape = Record(
    &[
        ("filesystem", Text),
        ("path", PATH),
        ("overwrite", Flag),
        ("user", OWNER),
        ("group", OWNER),
        ("target", NAME),
        ("hard", Flag),
    ],
    default_to_root_filesystem,
);

fn default_to_root_filesystem(entry: &mut Fields) -> values::Checked {
    if text(entry, "filesystem").is_empty() {
        entry.insert("filesystem".into(), ROOT.into());
    }
    Ok(())
}

const UNIT: Shape = record(&[
    ("name", Required(&Checked(unit_name))),
    ("enable", Flag),
    ("enabled", Flag),
    ("mask", Flag),
    ("contents", Checked(values::unit_text)),
    ("dropins", List(&DROP_IN)),
]);

fn unit_name(name: &str) -> values::Checked {
    let types = "automount device mount path scope service slice snapshot socket swap target timer";
    require(ends_in(name, &Vec::from_iter(types.split(' '))), "must end in a type of unit, such as .service")
}

const NETWORK_UNIT: Shape = record(&[
    ("name", Required(&Checked(network_unit_name))),
    ("contents", Checked(values::unit_text)),
    ("dropins", List(&DROP_IN)),
]);

fn network_unit_name(name: &str) -> values::Checked {
    require(ends_in(name, &["link", "netdev", "network"]), "must end in .link, .netdev or .network")
}

const DROP_IN: Shape = record(&[
    ("name", Required(&Checked(|name| require(ends_in(name, &["conf"]), "must end in .conf")))),
    ("contents", Checked(values::unit_text)),
]);

const USER: Shape = record(&[
    ("name", NAME),
    ("password_hash", Text),
    ("ssh_authorized_keys", TEXTS),
    ("uid", COUNT),
    ("gecos", Text),
    ("home_dir", Text),
    ("no_create_home", Flag),
    ("primary_group", Text),
    ("groups", TEXTS),
    ("no_user_group", Flag),
    ("no_log_init", Flag),
    ("shell", Text),
    ("system", Flag),
    ("create", OUTDATED),
]);

const GROUP: Shape = record(&[("name", NAME), ("gid", COUNT), ("password_hash", Text), ("system", Flag)]);

fn text<'a>(fields: &'a Fields, name: &str) -> &'a str {
    fields.get(name).and_then(Value::as_str).unwrap_or_default()
}
