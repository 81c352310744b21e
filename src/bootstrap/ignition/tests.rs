use capstan_api::bootstrap::KubeadmConfigSpec;

use super::*;
use crate::tests::{NEW, parse, render_text};
use crate::{BootstrapRole, check_format};

const EVERY_SETTING: &str = include_str!("every-setting.yaml");

fn render(role: BootstrapRole, spec: &str) -> Value {
    serde_json::from_str(&render_text(role, NEW, spec).unwrap()).unwrap()
}

fn entry<'a>(config: &'a Value, path: &str) -> &'a Value {
    config["storage"]["files"].as_array().unwrap().iter().find(|file| file["path"] == path).expect(path)
}

fn content(config: &Value, path: &str) -> String {
    let encoded = entry(config, path)["contents"]["source"].as_str().unwrap().strip_prefix("data:,").unwrap();
    form_urlencoded::parse(encoded.as_bytes()).map(|(text, _)| text).collect()
}

fn with_additional(text: &str, strict: bool) -> KubeadmConfigSpec {
    let settings = json!({"containerLinuxConfig": {"additionalConfig": text, "strict": strict}});
    serde_json::from_value(json!({"format": "ignition", "ignition": settings})).unwrap()
}

#[test]
fn one_unit_runs_the_commands_and_kubeadm_until_they_succeed() {
    let config = render(BootstrapRole::JoinWorker, EVERY_SETTING);
    let unit = &config["systemd"]["units"][0];
    assert_eq!((&unit["name"], &unit["enabled"]), (&json!("kubeadm.service"), &json!(true)));
    for line in ["ConditionPathExists=/etc/kubeadm.yml", "ExecStart=/etc/kubeadm.sh", "Type=oneshot"] {
        assert!(unit["contents"].as_str().unwrap().lines().any(|own| own == line), "{line}");
    }
    assert_eq!(
        content(&config, SCRIPT_PATH).replace("\n\n", "\n"),
        "#!/bin/bash\nset -e\nexport A='{{ a }}'\nif true; then\n  echo b\nfi\n\
         kubeadm join --config /etc/kubeadm.yml --v 5\nmkdir -p /run/cluster-api\n\
         echo success > /run/cluster-api/bootstrap-success.complete\nmv /etc/kubeadm.yml /tmp/\necho done\n"
    );
    assert_eq!([SCRIPT_PATH, CONFIG_PATH].map(|path| entry(&config, path)["mode"].clone()), [0o700, 0o600]);
    let node = parse::<Value>(&content(&config, CONFIG_PATH))["nodeRegistration"].take();
    assert_eq!([&node["name"], &node["criSocket"]], ["${HOST}", r#"{{- "b" -}}"#]);

    let first = render(BootstrapRole::Init, "format: ignition");
    assert!(content(&first, SCRIPT_PATH).contains("\nkubeadm init --config /etc/kubeadm.yml\n"));
    assert_eq!(serde_saphyr::from_multiple::<Value>(&content(&first, CONFIG_PATH)).unwrap().len(), 2);
    assert_eq!(content(&first, "/etc/kubernetes/pki/ca.key"), "private\n");
    assert_eq!(entry(&first, "/etc/kubernetes/pki/ca.key")["mode"], 0o600);
}

#[test]
fn a_token_can_be_found_in_the_data() {
    let token = "abcdef.0123456789abcdef";
    let spec = format!(
        "{{format: ignition, joinConfiguration: {{discovery: {{bootstrapToken: {{token: {token}}}}}}}}}"
    );
    assert!(render_text(BootstrapRole::JoinWorker, NEW, &spec).unwrap().contains(token));
}

#[test]
fn files_keep_their_bytes_owners_and_modes() {
    for (given, mode, source, more) in [
        ("", 0o644, "", ""),
        ("content: a + b%, permissions: '640', append: true", 0o640, "a%20%2B%20b%25%0A", "append: true"),
        (r#"content: "/w\nA=", encoding: base64, owner: ':g'"#, 0o644, "%FF%00", "group: {name: g}"),
        ("contentFrom: {secret: {name: s, key: binary}}, owner: u", 0o644, "%FF%00", "user: {name: u}"),
    ] {
        let config =
            render(BootstrapRole::Init, &format!("{{format: ignition, files: [{{path: /f, {given}}}]}}"));
        let expected = format!(
            "{{filesystem: root, path: /f, mode: {mode}, contents: {{source: 'data:,{source}'}}, {more}}}"
        );
        assert_eq!(entry(&config, "/f"), &parse::<Value>(&expected));
    }
    let spec = "{format: ignition, files: [{path: /f, encoding: base64, contentFrom: {secret: {name: s, key: text}}}]}";
    assert_eq!(
        render_text(BootstrapRole::Init, NEW, spec).unwrap_err().to_string(),
        "File /f: must be valid base64"
    );
}

#[test]
fn a_user_with_a_dot_in_the_name_gets_a_file_that_sudo_reads() {
    let config = render(
        BootstrapRole::JoinWorker,
        "{format: ignition, users: [{name: on.call, sudo: ALL=(ALL) ALL}]}",
    );
    assert_eq!(content(&config, "/etc/sudoers.d/on%2Ecall"), "on.call ALL=(ALL) ALL\n");
}

#[test]
fn host_settings_take_ignitions_names() {
    let config = render(BootstrapRole::JoinWorker, EVERY_SETTING);
    let expected: Vec<Value> = parse(
        "
- {name: ops, gecos: Operations, groups: [wheel, docker], homeDir: /srv/ops, shell: /bin/sh, primaryGroup: users,
   passwordHash: $6$hash, sshAuthorizedKeys: [ssh-ed25519 AAAA]}
- {device: /dev/sdb, wipeTable: true, partitions: [{}]}
- {name: etcd, mount: {device: /dev/sdb1, format: ext4, label: etcd, wipeFilesystem: false, options: [-F]}}
- {name: ntpd.service, enabled: true}
- var-lib-etcd.mount
",
    );
    let places = [
        "/passwd/users/0",
        "/storage/disks/0",
        "/storage/filesystems/0",
        "/systemd/units/1",
        "/systemd/units/2/name",
    ];
    assert_eq!(expected, places.map(|place| config.pointer(place).unwrap().clone()));
    let mount = config["systemd"]["units"][2]["contents"].as_str().unwrap();
    assert!(mount.contains("\nWhat=/dev/sdb1\nWhere=/var/lib/etcd\nOptions=noatime,nofail\n"));
    assert_eq!(content(&config, "/etc/sudoers.d/ops"), "ops ALL=(ALL) NOPASSWD:ALL\n");
    assert!(
        content(&config, "/etc/ssh/sshd_config").ends_with("Match User ops\n  PasswordAuthentication yes\n")
    );
    assert!(content(&config, "/etc/ntp.conf").starts_with("server a.example\nserver b.example\nrestrict"));
}

#[test]
fn what_is_switched_off_leaves_no_trace() {
    let spec = "{format: ignition, ntp: {enabled: false, servers: [a]}, users: [{name: a, sudo: 'false'}],
                 diskSetup: {partitions: [{device: /d, layout: false}]}}";
    let mut expected = render(BootstrapRole::JoinWorker, "format: ignition");
    append(&mut expected, parse("{passwd: {users: [{name: a}]}, storage: {disks: [{device: /d}]}}"));
    assert_eq!(render(BootstrapRole::JoinWorker, spec), expected);
}

#[test]
fn a_mount_unit_has_the_name_that_systemd_demands() {
    let setup = parse("filesystems: [{device: /d, label: a}]");
    let unit = host::mount_unit(&["a".into(), "//.x/etcd-1.d/5%/".into()], &setup).unwrap();
    assert_eq!(unit["name"], r"\x2ex-etcd\x2d1.d-5\x25.mount");
    assert!(unit["contents"].as_str().unwrap().contains("\nWhere=/.x/etcd-1.d/5%%\n"));
}

#[test]
fn an_additional_config_is_translated_and_comes_last() {
    let text = parse::<KubeadmConfigSpec>(EVERY_SETTING).ignition.container_linux_config.additional_config;
    let text = text.unwrap();
    let expected: Value = parse(
        &r#"
ignition:
  config: {append: [{source: "https://config.example/more.ign", verification: {hash: sha512-SUM}}]}
  timeouts: {httpResponseHeaders: 5, httpTotal: 0}
  security: {tls: {certificateAuthorities: [{source: "data:,ca"}]}}
storage:
  disks:
  - device: /dev/sdc
    wipeTable: true
    partitions:
    - {label: a, number: 1, startMiB: 1, sizeMiB: 1536, typeGuid: a19d880f-05fc-4d3b-a006-743f0f84911e}
    - {number: 2, sizeMiB: 0, guid: 01234567-89ab-cdef-0123-456789abcdef}
  raid: [{name: md, level: "1", devices: [/dev/sdc1, /dev/sdc2], spares: 1, options: [--force]}]
  filesystems:
  - {name: data, mount: {device: /dev/md/md, format: xfs, wipeFilesystem: true, label: data, options: [-f]}}
  files:
  - {filesystem: root, path: /inline, mode: 384, user: {id: 500}, group: {name: core}, append: true,
     contents: {source: "data:,a%20b"}}
  - {filesystem: data, path: /remote, mode: 420, contents: {source: "https://f.example/a", compression: gzip}}
  - {filesystem: root, path: /empty, mode: 420, overwrite: false, contents: {source: "data:,"}}
  directories: [{filesystem: root, path: /folder, mode: 493}]
  links: [{filesystem: root, path: /link, target: /inline, hard: true}]
systemd:
  units:
  - {name: locksmithd.service, mask: true}
  - {name: a.timer, enabled: false}
  - name: kubeadm.service
    dropins: [{name: 10-more.conf, contents: "[Service]\n# Comment\nExecStartPre=/bin/echo \\\n  more\n"}]
networkd:
  units: [{name: 10-a.network, contents: "[Match]\nName=a\n", dropins: [{name: a.conf}]}]
passwd:
  users: [{name: core, sshAuthorizedKeys: [ssh-ed25519 BBBB], uid: 500, noCreateHome: true}]
  groups: [{name: staff, gid: 600, system: true}]
"#
        .replace("SUM", &"ab".repeat(64)),
    );
    for text in [text.clone(), format!("\u{feff}---\n---\n{text}---\n# end\n").replace('\n', "\r\n")] {
        let translation = additional::translate(&text).unwrap();
        assert_eq!((&translation.config, translation.unknown_keys), (&expected, vec![]));
    }
    let config = render(BootstrapRole::JoinWorker, EVERY_SETTING);
    assert_eq!(config["ignition"]["version"], "2.3.0");
    assert_eq!(config["systemd"]["units"][5], expected["systemd"]["units"][2]);
    assert_eq!(additional::translate("# nothing").unwrap().config, json!({}));
}

#[test]
fn an_unknown_key_is_a_warning_unless_strict() {
    let text = "systemd: {units: [{name: a.service, enbaled: true}]}";
    let [warning] = &faults(&with_additional(text, false))[..] else { panic!() };
    assert!(warning.is_warning && warning.message.starts_with("systemd.units[0].enbaled is not a known key"));
    assert_eq!(check_format(&with_additional(text, false)), Ok(()));
    assert_eq!(check_format(&with_additional(text, true)), Err(Error::Invalid(warning.to_string())));
}

#[test]
fn a_fault_in_an_additional_config_is_named_and_not_quoted() {
    let file = |fields: &str| format!("storage: {{files: [{{path: /a, {fields}}}]}}");
    let disk = |list: &str| format!("storage: {{disks: [{{device: /a, partitions: [{list}]}}]}}");
    for (text, expected) in [
        ("hunter2".into(), "must be a mapping"),
        ("---\n---\na: b\nc: [hunter2".into(), "line 4: invalid YAML"),
        ("a: b\n---\nc: d".into(), "has several YAML documents"),
        ("- ".repeat(10_000), "line 1: "),
        ("version: 1.0.0".into(), "version must be a whole number"),
        ("locksmith: {reboot_strategy: off}".into(), "locksmith is not supported: write"),
        ("etcd: {}".into(), "etcd is not supported"),
        ("passwd: {users: [{name: a, create: {}}]}".into(), "passwd.users[0].create is not supported"),
        ("passwd: {users: {name: hunter2}}".into(), "passwd.users must be a list"),
        ("storage: {links: [{path: /a}]}".into(), "storage.links[0].target is required"),
        ("storage: {links: [{path: hunter2}]}".into(), "storage.links[0].path must be a full path"),
        (file("contents: {local: hunter2}"), "storage.files[0].contents.local is not supported"),
        (file("contents: {inline: 0644}"), "storage.files[0].contents.inline must be a string"),
        (file("contents: {inline: a, remote: {url: 'data:,b'}}"), "storage.files[0].contents has both"),
        (file("contents: {remote: {url: 'ftp://hunter2'}}"), "storage.files[0].contents.remote.url must"),
        (file("contents: {remote: {url: 'data:,5%'}}"), "storage.files[0].contents.remote.url must"),
        (
            file("contents: {remote: {verification: {hash: {function: md5, sum: a}}}}"),
            "storage.files[0].contents.remote.verification must have a sha512",
        ),
        (file("mode: 010000"), "storage.files[0].mode must be a whole number from 0 to 4095"),
        (file("append: true, overwrite: true"), "storage.files[0] has both append and overwrite"),
        (file("user: {id: 1, name: a}"), "storage.files[0].user has both"),
        (disk("{size: 1KiB}"), "storage.disks[0].partitions[0].size must be a whole number of MiB"),
        (disk("{size: 5}"), "storage.disks[0].partitions[0].size must be a whole number of MiB"),
        (disk("{number: 1}, {number: 1}"), "storage.disks[0] has two partitions"),
        (disk("{type_guid: linux}"), "storage.disks[0].partitions[0].type_guid must be a GUID"),
        ("storage: {filesystems: [{name: a}]}".into(), "storage.filesystems[0] must have either"),
        ("storage: {raid: [{name: a, level: 0, devices: [], spares: 1}]}".into(), "storage.raid[0] cannot"),
        ("systemd: {units: [{name: a}]}".into(), "systemd.units[0].name must end in"),
        (
            r#"systemd: {units: [{name: a.service, contents: "[Unit]\nhunter2"}]}"#.into(),
            "systemd.units[0].contents must have a [section]",
        ),
    ] {
        let message = check_format(&with_additional(&text, false)).unwrap_err().to_string();
        let expected = format!("spec.ignition.containerLinuxConfig.additionalConfig: {expected}");
        assert!(message.starts_with(&expected) && !message.contains("hunter2"), "{expected}: {message}");
    }
}

#[test]
fn what_ignition_cannot_do_is_refused_by_name() {
    let filesystem = |fields| format!("diskSetup: {{filesystems: [{{device: /d, {fields}}}]}}");
    let mount = |fields| format!("{}, mounts: [[{fields}]]", filesystem("filesystem: xfs, label: a"));
    for (spec, field) in [
        ("bootCommands: [a]".into(), "bootCommands"),
        ("files: [{path: /a}, {path: a}]".into(), "files[1].path"),
        ("files: [{path: /a, encoding: gzip}]".into(), "files[0].encoding"),
        ("files: [{path: /a, permissions: '0648'}]".into(), "files[0].permissions"),
        ("files: [{path: /a, encoding: base64, content: '*'}]".into(), "files[0].content"),
        ("users: [{name: a, inactive: true}]".into(), "users[0].inactive"),
        ("users: [{name: ../a}]".into(), "users[0].name"),
        (r#"ntp: {servers: ["a\nb"]}"#.into(), "ntp.servers[0]"),
        ("clusterConfiguration: {certificatesDir: pki}".into(), "clusterConfiguration.certificatesDir"),
        (
            "diskSetup: {partitions: [{device: /d, tableType: mbr}]}".into(),
            "diskSetup.partitions[0].tableType",
        ),
        (
            "diskSetup: {partitions: [{device: /d, diskLayout: [{}]}]}".into(),
            "diskSetup.partitions[0].diskLayout",
        ),
        (filesystem("filesystem: ntfs"), "diskSetup.filesystems[0].filesystem"),
        (filesystem("filesystem: vfat, label: twelve-bytes"), "diskSetup.filesystems[0].label"),
        (filesystem("filesystem: xfs, partition: auto"), "diskSetup.filesystems[0].partition"),
        (filesystem("filesystem: xfs, replaceFS: ntfs"), "diskSetup.filesystems[0].replaceFS"),
        (mount("a"), "mounts[0]"),
        (mount("LABEL=a, /a"), "mounts[0]"),
        (mount("a, /a/../b"), "mounts[0]"),
        (mount(r#"a, /a, "ro\nWhat=/e""#), "mounts[0]"),
    ] {
        let found = faults(&parse(&format!("{{format: ignition, {spec}}}")));
        let [fault] = &found[..] else { panic!("{spec}: {found:?}") };
        assert!(fault.to_string().starts_with(&format!("spec.{field}: ")), "{spec}: {fault}");
        assert_eq!(faults(&parse(&format!("{{{spec}}}"))), []);
    }
}

mod validator {
    use std::process::Command;

    use super::*;

    #[test]
    #[ignore = "needs Ignition's validator"]
    fn ignitions_validator_accepts_every_setting() {
        let validator = std::env::var_os("IGNITION_VALIDATE")
            .expect("set IGNITION_VALIDATE to the path of ignition-validate 0.x, which reads version 2.3");
        let remarks = |data: &str| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, data).unwrap();
            let output = Command::new(&validator).arg(file.path()).output().unwrap();
            (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
        };
        for role in [BootstrapRole::Init, BootstrapRole::JoinControlPlane, BootstrapRole::JoinWorker] {
            for spec in ["format: ignition", EVERY_SETTING] {
                let data = render_text(role, NEW, spec).unwrap();
                let (is_valid, said) = remarks(&data);
                // Ignition's schema has `security.tls` and its parser reads it, but its validator overlooks the key.
                let mistaken = said.matches("Config has unrecognized key: tls\n").count();
                assert!(is_valid && said.lines().count() == 4 * mistaken, "{role:?}: {said}");
                assert!(!remarks(&data.replace("kubeadm.service", "kubeadm")).0);
            }
        }
    }
}
