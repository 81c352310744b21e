use k8s_openapi::ByteString;
use serde::de::DeserializeOwned;

use super::*;

pub const NEW: &str = "v1.31.0";
const OLD: &str = "v1.30.9";

pub fn parse<T: DeserializeOwned>(yaml: &str) -> T {
    serde_json::from_value(serde_saphyr::from_str(yaml).unwrap()).unwrap()
}

pub fn render_text(role: BootstrapRole, version: &str, spec: &str) -> Result<String, Error> {
    let cluster = parse(
        "{metadata: {name: c}, spec: {controlPlaneEndpoint: {host: '::1', port: 6443}, clusterNetwork: {
          serviceDomain: c.local, pods: {cidrBlocks: [10.1.0.0/16, 'fd00::/48']}}}}",
    );
    let entries: [(&str, &[u8]); 3] =
        [("text", b"$6$hash\n"), ("binary", b"\xff\x00"), ("broken", b"{{ hunter2 }}")];
    let entries = Some(entries.map(|(key, bytes)| (key.to_owned(), ByteString(bytes.to_vec()))).into());
    let spec: KubeadmConfigSpec = parse(spec);
    let pair = KeyPair { certificate: "public\n".into(), key: "private\n".into() };
    let purposes = capstan_api::pki::CertificateSettings::from(&spec.cluster_configuration).purposes();
    data(&Input {
        spec: &spec,
        role,
        is_rotating: false,
        restore: None,
        cluster: &cluster,
        version: Some(version).filter(|version| !version.is_empty()),
        control_plane_version: (role == BootstrapRole::JoinWorker).then_some("1.32.1"),
        secrets: &[("s".to_owned(), Arc::new(Secret { data: entries, ..Default::default() }))].into(),
        certificates: &purposes
            .filter(|_| role != BootstrapRole::JoinWorker)
            .map(|purpose| (purpose, &pair))
            .collect::<Vec<_>>(),
    })
}

fn render(role: BootstrapRole, version: &str, spec: &str) -> Result<Value, Error> {
    let text = render_text(role, version, spec)?;
    assert!(text.starts_with("## template: jinja\n#cloud-config\n"));
    Ok(parse(&text))
}

fn file<'a>(config: &'a Value, path: &str) -> &'a Value {
    config["write_files"].as_array().unwrap().iter().find(|file| file["path"] == path).unwrap()
}

fn documents(config: &Value, path: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(file(config, path)["content"].as_str().unwrap()).unwrap()
}

const INIT: &str = "
clusterConfiguration:
  apiServer: {extraArgs: [{name: a, value: 'on'}, {name: b, value: ''}], extraEnvs: [{name: E}]}
  certificateValidityPeriodDays: 2
  encryptionAlgorithm: ECDSA-P256
initConfiguration:
  bootstrapTokens: [{token: t, ttlSeconds: 0}]
  nodeRegistration: {name: '{{ ds[\"id\"] }}', taints: [], imagePullSerial: false}
  timeouts: {controlPlaneComponentHealthCheckSeconds: 90, etcdAPICallSeconds: 5}
";

#[test]
fn kubeadm_v1beta4_is_written_from_1_31() {
    let expected: Vec<Value> = parse(
        "
- apiVersion: kubeadm.k8s.io/v1beta4
  kind: ClusterConfiguration
  clusterName: c
  kubernetesVersion: v1.31.0
  controlPlaneEndpoint: '[::1]:6443'
  networking: {dnsDomain: c.local, podSubnet: '10.1.0.0/16,fd00::/48'}
  apiServer: {extraArgs: [{name: a, value: 'on'}, {name: b, value: ''}], extraEnvs: [{name: E}]}
  certificateValidityPeriod: 48h
  encryptionAlgorithm: ECDSA-P256
- apiVersion: kubeadm.k8s.io/v1beta4
  kind: InitConfiguration
  bootstrapTokens: [{token: t, ttl: 0s}]
  nodeRegistration: {name: '{{ ds[\"id\"] }}', taints: [], imagePullSerial: false}
  timeouts: {controlPlaneComponentHealthCheck: 90s, etcdAPICall: 5s}
",
    );
    assert_eq!(documents(&render(BootstrapRole::Init, NEW, INIT).unwrap(), INIT_PATH), expected);
}

#[test]
fn kubeadm_v1beta3_gets_flags_as_maps_and_no_newer_fields() {
    let [cluster, init] = &documents(&render(BootstrapRole::Init, OLD, INIT).unwrap(), INIT_PATH)[..] else {
        panic!()
    };
    assert_eq!(cluster["apiVersion"], "kubeadm.k8s.io/v1beta3");
    assert_eq!(
        cluster["apiServer"],
        json!({"extraArgs": {"a": "on", "b": ""}, "timeoutForControlPlane": "90s"})
    );
    assert_eq!(init["nodeRegistration"], json!({"name": "{{ ds[\"id\"] }}", "taints": []}));
    assert_eq!([&cluster["certificateValidityPeriod"], &init["timeouts"]], [&Value::Null; 2]);

    let join =
        render(BootstrapRole::JoinWorker, OLD, "joinConfiguration: {timeouts: {tlsBootstrapSeconds: 7}}")
            .unwrap();
    assert_eq!(documents(&join, JOIN_PATH)[0]["discovery"], json!({"timeout": "7s"}));
}

#[test]
fn only_workers_get_the_uninitialized_taint_and_only_once() {
    let ours = json!({"key": "node.cluster.x-k8s.io/uninitialized", "effect": "NoSchedule"});
    let theirs = json!({"key": "a", "effect": "NoExecute"});
    let join = |role, taints: Value| {
        let spec = json!({"joinConfiguration": {"nodeRegistration": {"taints": taints}}});
        documents(&render(role, NEW, &spec.to_string()).unwrap(), JOIN_PATH).remove(0)
    };
    for given in [json!([theirs]), json!([theirs, ours])] {
        assert_eq!(
            join(BootstrapRole::JoinWorker, given)["nodeRegistration"]["taints"],
            json!([theirs, ours])
        );
    }
    let control_plane = join(BootstrapRole::JoinControlPlane, Value::Null);
    assert_eq!(
        (&control_plane["controlPlane"], &control_plane["nodeRegistration"]),
        (&json!({}), &Value::Null)
    );
}

#[test]
fn certificates_go_where_kubeadm_looks_for_them() {
    let paths = |spec, permissions: &str| -> Vec<Value> {
        let config = render(BootstrapRole::JoinControlPlane, NEW, spec).unwrap();
        let files = config["write_files"].as_array().unwrap().iter();
        let content = if permissions == "0600" { "private\n" } else { "public\n" };
        let matching = files.filter(|file| file["permissions"] == permissions && file["content"] == content);
        matching.map(|file| file["path"].clone()).collect()
    };
    let standard = ["ca.key", "etcd/ca.key", "front-proxy-ca.key", "sa.key"];
    assert_eq!(paths("{}", "0600"), standard.map(|name| format!("/etc/kubernetes/pki/{name}")));
    let external = "clusterConfiguration: {certificatesDir: /p/, etcd: {external: {caFile: /a, certFile: /c, keyFile: /k}}}";
    assert_eq!(paths(external, "0640"), ["/p/ca.crt", "/a", "/p/front-proxy-ca.crt", "/p/sa.pub", "/c"]);
    assert_eq!(paths(external, "0600"), ["/p/ca.key", "/p/front-proxy-ca.key", "/p/sa.key", "/k"]);
}

#[test]
fn file_content_reaches_the_host() {
    let template =
        "contentFormat: Template, content: '{{ if .controlPlane }}{{ .controlPlane.version }}{{ end }}'";
    for (role, given, written) in [
        (BootstrapRole::Init, "", "content: ''"),
        (
            BootstrapRole::Init,
            "content: ' a', append: true, permissions: '0644'",
            r#"content: " a\n", append: true, permissions: '0644'"#,
        ),
        (BootstrapRole::Init, r#"content: "a\r\n\r\n""#, r#"content: "a\r\n\r\n""#),
        (BootstrapRole::Init, "content: YQ==, encoding: base64", "content: YQ==, encoding: base64"),
        (BootstrapRole::Init, "contentFrom: {secret: {name: s, key: text}}", r#"content: "$6$hash\n""#),
        (
            BootstrapRole::Init,
            "contentFrom: {secret: {name: s, key: binary}}",
            "content: /wA=, encoding: base64",
        ),
        (
            BootstrapRole::Init,
            "contentFrom: {secret: {name: s, key: binary}}, encoding: gzip",
            "content: /wA=, encoding: gzip+base64",
        ),
        (BootstrapRole::Init, template, "content: ''"),
        (BootstrapRole::JoinWorker, template, r#"content: "v1.32.1\n""#),
    ] {
        let config = render(role, NEW, &format!("files: [{{path: /f, {given}}}]")).unwrap();
        assert_eq!(file(&config, "/f"), &parse::<Value>(&format!("{{path: /f, {written}}}")), "{given}");
    }
}

#[test]
fn host_settings_take_cloud_inits_names() {
    let spec = "
verbosity: 5
bootCommands: ['1:30']
preKubeadmCommands: ['true']
postKubeadmCommands: [\"a\\nb\"]
ntp: {enabled: false, servers: [time.example]}
mounts: [[LABEL=etcd, /var/lib/etcd, ext4, defaults, '0', '2']]
users:
- {name: 'no', passwdFrom: {secret: {name: s, key: text}}, homeDir: /h, lockPassword: false, sudo: 'False'}
diskSetup:
  partitions:
  - {device: /dev/a, layout: true, overwrite: false, tableType: gpt}
  - {device: /dev/b, diskLayout: [{percentage: 40}, {percentage: 60, partitionType: NTFS}]}
  filesystems: [{device: /dev/a, filesystem: ext4, replaceFS: ntfs, extraOpts: [-F]}]
";
    let expected: Value = parse(
        "
bootcmd: ['1:30']
runcmd:
- 'true'
- kubeadm init --config /run/kubeadm/kubeadm.yaml --v 5 && echo success > /run/cluster-api/bootstrap-success.complete
- \"a\\nb\"
ntp: {enabled: false, servers: [time.example]}
mounts: [[LABEL=etcd, /var/lib/etcd, ext4, defaults, '0', '2']]
users: [{name: 'no', passwd: $6$hash, homedir: /h, lock_passwd: false}]
disk_setup:
  /dev/a: {layout: true, overwrite: false, table_type: gpt}
  /dev/b: {layout: [40, [60, '07']]}
fs_setup: [{device: /dev/a, filesystem: ext4, replace_fs: ntfs, extra_opts: [-F]}]
",
    );
    let mut config = render(BootstrapRole::Init, NEW, spec).unwrap();
    config.as_object_mut().unwrap().remove("write_files");
    assert_eq!(config, expected);
}

#[test]
fn a_discovery_kubeconfig_becomes_a_file() {
    let spec = "joinConfiguration: {discovery: {file: {kubeConfigPath: /k, kubeConfig: {
                cluster: {proxyURL: p}, user: {exec: {command: c}}}}}}";
    let config = render(BootstrapRole::JoinWorker, NEW, spec).unwrap();
    assert_eq!(documents(&config, JOIN_PATH)[0]["discovery"], json!({"file": {"kubeConfigPath": "/k"}}));
    let kubeconfig = documents(&config, "/k").remove(0);
    assert_eq!(kubeconfig["clusters"][0]["cluster"], json!({"proxy-url": "p"}));
    let exec =
        json!({"command": "c", "apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never"});
    assert_eq!(kubeconfig["users"][0]["user"]["exec"], exec);
}

#[test]
fn what_cannot_be_rendered_is_explained_without_quoting_secrets() {
    for (version, spec, expected) in [
        ("", "{}", "has no version"),
        ("latest", "{}", "not a Kubernetes version"),
        ("v1.21.14", "{}", "too old"),
        (NEW, "format: other", "spec.format: must be cloud-config or ignition"),
        (NEW, "ignition: {containerLinuxConfig: {strict: true}}", "spec.format: must be ignition"),
        (NEW, "joinConfiguration: {controlPlane: {}}", "the owner is a worker"),
        (NEW, "files: [{path: /f, contentFrom: {secret: {name: x, key: k}}}]", "Secret x does not exist"),
        (NEW, "users: [{name: u, passwdFrom: {secret: {name: s, key: k}}}]", "Secret s has no key k"),
        (NEW, "users: [{name: u, passwd: hunter2, passwdFrom: {}}]", "User u has both"),
        (NEW, "files: [{path: /f, content: a, contentFrom: {}}]", "File /f has both"),
        (
            NEW,
            "files: [{path: /f, encoding: base64, contentFrom: {secret: {name: s, key: binary}}}]",
            "binary",
        ),
        (NEW, "files: [{path: /f, contentFormat: Template, content: '{{ nope }}'}]", "nope"),
        (
            NEW,
            "files: [{path: /f, contentFormat: Template, contentFrom: {secret: {name: s, key: broken}}}]",
            "fails",
        ),
        (
            NEW,
            "diskSetup: {partitions: [{device: d, diskLayout: [{percentage: 60}, {percentage: 60}]}]}",
            "over 100",
        ),
    ] {
        let message = render(BootstrapRole::JoinWorker, version, spec).unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains("hunter2"), "{spec}: {message}");
    }
}

#[test]
fn data_that_no_secret_could_hold_is_refused() {
    let file = |number: usize| {
        let content = r#"{{ printf "%900000d" 1 }}"#;
        json!({"path": format!("/{number}"), "contentFormat": "Template", "content": content})
    };
    for (count, fits) in [(1, true), (2, false), (200, false)] {
        let spec = json!({"files": Value::from_iter((0..count).map(file))}).to_string();
        let refusal = Error::Invalid("The bootstrap data exceeds the limit of 1 MiB for a Secret".to_owned());
        assert_eq!(render_text(BootstrapRole::Init, "v1.34.0", &spec).err(), (!fits).then_some(refusal));
    }
}

#[test]
fn kubeadms_file_is_laid_out_as_commands_that_edit_its_lines_expect() {
    let spec = r#"
clusterConfiguration:
  controlPlaneEndpoint: 10.0.0.1:6443
  apiServer: {certSANs: [127.0.0.1], extraArgs: [{name: v, value: '4'}]}
initConfiguration:
  nodeRegistration: {name: "{{ ds['id'] }}"}
"#;
    let config = render(BootstrapRole::Init, NEW, spec).unwrap();
    let text = file(&config, INIT_PATH)["content"].as_str().unwrap();
    for lines in [
        "\napiServer:\n  certSANs:\n  - 127.0.0.1\n  extraArgs:\n  - name: v\n    value: \"4\"\n",
        "\ncontrolPlaneEndpoint: 10.0.0.1:6443\n",
        "\nnodeRegistration:\n  name: '{{ ds['id'] }}'\n",
    ] {
        assert!(text.contains(lines), "{lines} is not in\n{text}");
    }
    let edited =
        text.replace("{{ ds['id'] }}", "host").replace("extraArgs:", "extraArgs:\n  - name: a\n    value: b");
    let documents: Vec<Value> = serde_saphyr::from_multiple(&edited).unwrap();
    assert_eq!(
        documents[0]["apiServer"]["extraArgs"],
        json!([{"name": "a", "value": "b"}, {"name": "v", "value": "4"}])
    );
}

#[test]
fn a_failed_restore_stops_kubeadm_in_both_formats() {
    let source = json!({"url": "https://s3/a?b='c'", "sha256": "", "key": "", "storeCa": "", "revision": 1, "hasNewEndpoint": false});
    let restore = restore::Restore {
        source: serde_json::from_value(source).unwrap(),
        now: capstan_api::Timestamp::UNIX_EPOCH,
    };
    let render = |spec: &str| {
        let (spec, cluster, secrets) = (&parse(spec), &Cluster::default(), &BTreeMap::new());
        let (role, version) = (BootstrapRole::Init, Some("v1.34.3"));
        let restore = Some(&restore);
        data(&Input {
            spec,
            role,
            cluster,
            version,
            control_plane_version: None,
            secrets,
            certificates: &[],
            is_rotating: false,
            restore,
        })
        .unwrap()
    };
    let config: Value = parse(&render("clusterConfiguration: {etcd: {local: {dataDir: /mnt/etcd}}}"));
    assert!(
        config["runcmd"][0]
            .as_str()
            .unwrap()
            .starts_with(&format!("sh {} && kubeadm init", restore::SCRIPT_PATH))
    );
    let script = file(&config, restore::SCRIPT_PATH)["content"].as_str().unwrap();
    assert!(
        script.contains("url='https://s3/a?b='\\''c")
            && ["{{", "{%", "{#"].iter().all(|jinja| !script.contains(jinja))
    );
    assert_eq!(
        documents(&config, INIT_PATH)[1]["nodeRegistration"]["ignorePreflightErrors"],
        json!(["DirAvailable--mnt-etcd"])
    );
    let config: Value =
        parse(&render("initConfiguration: {nodeRegistration: {ignorePreflightErrors: [all]}}"));
    assert_eq!(documents(&config, INIT_PATH)[1]["nodeRegistration"]["ignorePreflightErrors"], json!(["all"]));
    // `set -e` ends a script only for a command that stands alone.
    assert!(render("format: ignition").contains("capstan-restore-etcd.sh%0Akubeadm%20init"));
}
