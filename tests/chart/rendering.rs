//! What the chart renders, and its documentation.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use capstan_webhooks::admission::{HOOKS, Hook};
use serde_json::{Value, json};

use super::{CHART, IMAGE};
use crate::support::tool;

/// Its output, or its complaint. CRDs, which are slow to render, are off unless `values` says otherwise.
fn helm(arguments: &[&str], mut values: Value) -> Result<String, String> {
    let home = tempfile::tempdir().unwrap();
    let file = home.path().join("values.json");
    values["crds"]["install"] = (values["crds"]["install"] == true).into();
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = Command::new(tool("helm"));
    helm.args(arguments).args([CHART, "--values"]).arg(file).env_clear().env("HOME", home.path());
    let output = helm.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(out) } else { Err(out + &err) }
}

/// The objects of a release whose name and namespace would not be text if left unquoted.
fn render(values: Value) -> Vec<Value> {
    serde_saphyr::from_multiple(&helm(&["template", "true", "--namespace=123", IMAGE], values).unwrap())
        .unwrap()
}

fn all<'a>(objects: &'a [Value], kind: &str) -> Vec<&'a Value> {
    objects.iter().filter(|object| object["kind"] == kind).collect()
}

fn one<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    let [only] = all(objects, kind)[..] else { panic!("there is not exactly one {kind}") };
    only
}

fn arguments(objects: &[Value]) -> &Vec<Value> {
    one(objects, "Deployment")["spec"]["template"]["spec"]["containers"][0]["args"].as_array().unwrap()
}

fn read(path: &str) -> String {
    fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn read_yaml(path: &str) -> Value {
    serde_saphyr::from_str(&read(path)).unwrap()
}

fn every_option() -> Value {
    let on = json!({"enabled": true});
    json!({"serviceMonitor": on, "prometheusRule": on, "networkPolicy": on, "webhooks": {"certManager": on}})
}

#[test]
fn helm_lint_passes() {
    for values in [json!({"crds": {"install": true}}), every_option()] {
        helm(&["lint", "--strict", IMAGE], values).unwrap();
    }
}

#[test]
fn the_chart_has_the_crates_version() {
    let chart = read_yaml("charts/capstan/Chart.yaml");
    assert_eq!([&chart["version"], &chart["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);
}

#[test]
fn each_crd_is_whole_small_and_marked_never_to_be_deleted() {
    let objects = render(json!({"crds": {"install": true}}));
    let (rendered, declared) = (all(&objects, "CustomResourceDefinition"), capstan_api::crds());
    assert_eq!(rendered.len(), declared.len());
    for mut crd in declared {
        if let Some(namespace) = crd.pointer_mut("/spec/conversion/webhook/clientConfig/service/namespace") {
            *namespace = "123".into();
        }
        let annotations = &crd["metadata"]["annotations"];
        assert_eq!(annotations["helm.sh/resource-policy"], "keep");
        assert_eq!(annotations["argocd.argoproj.io/sync-options"], "Prune=false,Delete=false");
        assert_eq!(
            crd["metadata"]["labels"]["clusterctl.cluster.x-k8s.io"], "",
            "or a move would leave it behind"
        );
        let (name, size) = (&crd["metadata"]["name"], crd.to_string().len());
        assert!(rendered.contains(&&crd), "{name} differs: run `make crds`");
        assert!(size <= 230 * 1024, "{name} has {size} bytes: shorten its descriptions");
    }
}

#[test]
fn old_versions_are_served_only_with_webhooks_and_get_the_same_ca() {
    for values in [
        json!({"crds": {"install": true}, "webhooks": {"enabled": false}}),
        json!({"crds": {"install": true, "oldVersions": false}}),
    ] {
        let objects = render(values);
        let mut crds: Vec<Value> = all(&objects, "CustomResourceDefinition").into_iter().cloned().collect();
        // With one version it is never called.
        crds.iter_mut().for_each(|crd| _ = crd["spec"].as_object_mut().unwrap().remove("conversion"));
        assert!(capstan_api::current_crds().iter().all(|crd| crds.contains(crd)));
    }

    // The values of an earlier release lack oldVersions.
    let crds = json!({"install": true, "oldVersions": null});
    let objects = render(json!({"crds": crds, "webhooks": {"certManager": {"enabled": true}}}));
    assert!(
        all(&objects, "CustomResourceDefinition")
            .iter()
            .any(|crd| crd["spec"]["versions"][1]["served"] == true)
    );
    for crd in all(&objects, "CustomResourceDefinition") {
        let source = crd["metadata"]["annotations"]["cert-manager.io/inject-ca-from"].as_str();
        assert_eq!(source, crd["spec"].get("conversion").map(|_| "123/capi-serving-cert"));
    }
}

/// The webhooks by name.
fn hooks(objects: &[Value]) -> BTreeMap<String, Value> {
    let mut found = BTreeMap::new();
    for kind in ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"] {
        for hook in one(objects, kind)["webhooks"].as_array().unwrap() {
            found.insert(hook["name"].as_str().unwrap().to_owned(), json!([kind.starts_with('M'), hook]));
        }
    }
    found
}

#[test]
fn the_webhooks_are_those_that_the_manager_serves() {
    let service = json!({"name": "capi-webhook-service", "namespace": "123", "port": 443});
    let served = [true, false].into_iter().flat_map(|is_mutating| {
        let entries = capstan_sandbox::admission_webhooks(is_mutating, &service).unwrap();
        entries.into_iter().map(move |mut entry| {
            entry["failurePolicy"] = "Fail".into();
            entry["matchPolicy"] = "Equivalent".into();
            (entry["name"].as_str().unwrap().to_owned(), json!([is_mutating, entry]))
        })
    });
    assert_eq!(hooks(&render(json!({}))), served.chain(guards()).collect());
}

fn guards() -> impl Iterator<Item = (String, Value)> {
    let service = json!({"name": "capi-webhook-service", "namespace": "123", "port": 443});
    let entries = capstan_sandbox::guard_webhooks(&service).unwrap().into_iter();
    entries.map(|entry| (entry["name"].as_str().unwrap().to_owned(), json!([false, entry])))
}

#[test]
fn a_controller_that_is_off_leaves_its_kinds_to_others() {
    for (value, kind) in [
        ("controlPlane", "ControlPlane"),
        ("kubeadmControlPlane", "KubeadmControlPlane"),
        ("kubeadmBootstrap", "KubeadmConfig"),
    ] {
        let objects = render(json!({value: {"enabled": false}, "crds": {"install": true}}));
        assert!(arguments(&objects).contains(&format!("--controllers=*,-{}", kind.to_lowercase()).into()));
        let is_kept = |name: &str| name.trim_end_matches("Template") != kind;
        let crds = all(&objects, "CustomResourceDefinition");
        assert_eq!(crds.len(), capstan_api::crds().len() - 2);
        assert!(crds.iter().all(|crd| is_kept(crd["spec"]["names"]["kind"].as_str().unwrap())));
        let others = HOOKS.iter().filter(|hook| is_kept(&hook.kind.name));
        let names = others.map(Hook::name).chain(guards().map(|(name, _)| name));
        assert!(hooks(&objects).into_keys().eq(std::collections::BTreeSet::from_iter(names)));
    }
}

#[test]
fn the_options_fit_together() {
    let objects = render(every_option());
    assert_eq!(one(&objects, "PrometheusRule")["spec"], read_yaml("config/alerts.yaml"));

    let wanted = one(&objects, "ServiceMonitor")["spec"]["selector"]["matchLabels"].as_object().unwrap();
    let mut scraped = all(&objects, "Service");
    scraped.retain(|service| wanted.iter().all(|(key, value)| service["metadata"]["labels"][key] == *value));
    assert_eq!(scraped.len(), 1);
    assert_eq!(
        scraped[0]["spec"]["ports"][0]["name"],
        one(&objects, "ServiceMonitor")["spec"]["endpoints"][0]["port"]
    );

    let certificate = &one(&objects, "Certificate")["spec"];
    let pod = &one(&objects, "Deployment")["spec"]["template"]["spec"];
    assert_eq!(certificate["dnsNames"], json!(["capi-webhook-service.123.svc"]));
    assert_eq!(certificate["issuerRef"]["name"], one(&objects, "Issuer")["metadata"]["name"]);
    assert_eq!(certificate["secretName"], pod["volumes"][0]["secret"]["secretName"]);
    let mount = pod["containers"][0]["volumeMounts"][0]["mountPath"].as_str().unwrap();
    assert!(arguments(&objects).contains(&format!("--webhook-cert-dir={mount}").into()));
    assert!(!json!(all(&objects, "ClusterRole")).to_string().contains("webhookconfigurations"));
}

#[test]
fn values_stay_text() {
    const TEXT: &str = "a: {{ .Release.Name }} #\"b\"\n---\nkind: 'c' \\ é";
    let map = json!({"text": TEXT, "number": "1.10", "flag": "no"});
    let objects = render(json!({
        "image": {"tag": "1.10"},
        "imagePullSecrets": [{"name": "007"}],
        "watchNamespace": "1e3",
        "watchFilter": "null",
        "extraArgs": [TEXT, "true"],
        "extraEnv": [{"name": "A", "value": TEXT}],
        "podAnnotations": map,
        "podLabels": {"text": TEXT, "control-plane": "not the selector's"},
        "nodeSelector": map,
        "priorityClassName": "off",
        "serviceMonitor": {"enabled": true, "labels": map},
    }));
    let pod = &one(&objects, "Deployment")["spec"]["template"];
    for (pointer, value) in [
        ("/metadata/annotations", map.clone()),
        ("/metadata/labels/text", json!(TEXT)),
        ("/metadata/labels/control-plane", json!("controller-manager")),
        ("/metadata/labels/app.kubernetes.io~1instance", json!("true")),
        ("/spec/nodeSelector", map),
        ("/spec/priorityClassName", json!("off")),
        ("/spec/imagePullSecrets/0/name", json!("007")),
        ("/spec/containers/0/image", json!("example.com/capstan:1.10")),
        ("/spec/containers/0/env/0/value", json!(TEXT)),
    ] {
        assert_eq!(pod.pointer(pointer), Some(&value), "{pointer}");
    }
    assert!(
        arguments(&objects)
            .ends_with(&["--namespace=1e3", "--watch-filter=null", TEXT, "true"].map(Value::from))
    );
    assert_eq!(one(&objects, "ServiceMonitor")["metadata"]["labels"]["text"], TEXT);
    for namespace in objects.iter().filter_map(|object| object["metadata"].get("namespace")) {
        assert!(namespace == "123" || namespace == "1e3", "{namespace}");
    }
}

#[test]
fn a_bad_value_is_refused_by_name() {
    for (values, complaint) in [
        (json!({"image": {"repository": ""}}), "set image.repository"),
        (json!({"replica": 3}), "replica"),
        (json!({"image": {"tag": 1.1}}), "/image/tag"),
        (json!({"controlPlane": {"enabled": "false"}}), "/controlPlane/enabled"),
        (json!({"leaderElection": {"coreLease": "no-namespace"}}), "/leaderElection/coreLease"),
        (json!({"shards": [{"name": "a", "namespaceSelector": " "}]}), "/shards/0/namespaceSelector"),
        (
            json!({"shards": vec![json!({"name": "a", "namespaceSelector": "a"}); 2]}),
            "two shards have the name a",
        ),
        (
            json!({"shards": [{"name": "a", "namespaceSelector": "a"}], "watchNamespace": "a"}),
            "unset watchNamespace",
        ),
    ] {
        let image = if values["image"].get("repository").is_some() { "--set=replicas=2" } else { IMAGE };
        let refusal = helm(&["template", image], values).unwrap_err();
        assert!(refusal.contains(complaint), "{refusal}");
    }
}

#[test]
fn a_shards_pods_are_scraped_and_get_no_webhook_calls() {
    let objects = render(json!({"shards": [{"name": "123", "namespaceSelector": "a: b, !c"}]}));
    let [_, shard] = all(&objects, "Deployment")[..] else { panic!("there are not two Deployments") };
    let pod = &shard["spec"]["template"];
    let selects = |service: &&Value| {
        service["spec"]["selector"]
            .as_object()
            .unwrap()
            .iter()
            .all(|(key, value)| pod["metadata"]["labels"][key] == *value)
    };
    let services = Vec::from_iter(all(&objects, "Service").into_iter().filter(selects));
    assert!(
        matches!(services[..], [only] if only["metadata"]["labels"]["app.kubernetes.io/component"] == "metrics")
    );
    assert_eq!(pod["metadata"]["labels"]["capstan.cluster.x-k8s.io/shard"], "123");
    assert!(
        pod["spec"]["containers"][0]["args"]
            .as_array()
            .unwrap()
            .contains(&json!("--shard-selector=123:a: b, !c"))
    );
}

#[test]
fn a_second_release_needs_a_part_of_the_fleet_and_its_own_leases() {
    let (core, off) = (json!({"coreLease": "b/a"}), json!({"enabled": false}));
    let every =
        json!({"coreLease": "b/a", "kubeadmBootstrapLease": "b/b", "kubeadmControlPlaneLease": "b/c"});
    for (mut values, complaint) in [
        (json!({"watchNamespace": "b"}), Some("set leaderElection")),
        (json!({"watchFilter": "b", "leaderElection": core}), Some("set leaderElection")),
        (json!({"leaderElection": core}), Some("set watchNamespace")),
        (json!({"watchFilter": "b", "leaderElection": every}), None),
        (
            json!({"watchNamespace": "b", "leaderElection": core, "kubeadmBootstrap": off, "kubeadmControlPlane": off}),
            None,
        ),
        (json!({"watchNamespace": "b", "crds": {"install": true}}), None),
    ] {
        values["webhooks"]["enabled"] = false.into();
        match (helm(&["template", IMAGE], values.clone()), complaint) {
            (Ok(_), None) => {}
            (Err(refusal), Some(text)) if refusal.contains(text) => {}
            (result, _) => panic!("{values}: {:?}", result.err()),
        }
    }
}

/// As in a checkout by a git that does not make symbolic links.
#[test]
fn a_chart_without_its_linked_files_is_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let copy = scratch.path().join("chart");
    assert!(Command::new("cp").args(["-R", CHART]).arg(&copy).status().unwrap().success());
    for link in ["files/crds", "files/alerts.yaml"].map(|link| copy.join(link)) {
        let target = fs::read_link(&link).unwrap();
        fs::remove_file(&link).unwrap();
        fs::write(&link, target.to_str().unwrap()).unwrap();
    }
    for (values, file) in [
        ("crds.install=true", "files/crds"),
        ("crds.install=false,prometheusRule.enabled=true", "files/alerts.yaml"),
    ] {
        let output = Command::new(tool("helm"))
            .args(["template", IMAGE, "--set", values])
            .arg(&copy)
            .output()
            .unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(file), "{file}");
    }
}

/// The name and default of each value. An object whose keys the schema leaves open is one value.
fn defaults(name: &str, value: &Value, schema: &Value) -> Vec<(String, Value)> {
    match (value.as_object(), schema.get("properties")) {
        (Some(fields), Some(known)) if !fields.is_empty() => fields
            .iter()
            .flat_map(|(key, field)| defaults(&format!("{name}.{key}"), field, &known[key]))
            .collect(),
        _ => vec![(name.trim_start_matches('.').to_owned(), value.clone())],
    }
}

#[test]
fn the_manual_lists_every_value_with_its_default() {
    let schema = serde_json::from_str(&read("charts/capstan/values.schema.json")).unwrap();
    let actual = BTreeMap::from_iter(defaults("", &read_yaml("charts/capstan/values.yaml"), &schema));
    let manual = read("docs/reference/values.md");
    let rows = manual.lines().filter(|line| line.starts_with("| `")).map(|row| {
        let cells: Vec<&str> = row.split('`').collect();
        (cells[1].to_owned(), serde_saphyr::from_str::<Value>(cells[3]).unwrap())
    });
    assert_eq!(rows.collect::<BTreeMap<_, _>>(), actual);
}

#[test]
fn clusterctls_release_files_hold_the_chart_with_its_dollar_signs_escaped() {
    let home = tempfile::Builder::new().prefix("it's a ").tempdir().unwrap();
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/config/clusterctl/assemble.sh"));
    script.args(["out", IMAGE, "--set=crds.install=false", r#"--set-json=extraArgs=["${A}"]"#]);
    script.current_dir(&home).env("HELM", tool("helm")).env("HOME", home.path());
    assert!(script.status().unwrap().success());

    let documents = |path: &Path| -> Vec<Value> {
        serde_saphyr::from_multiple(&fs::read_to_string(path).unwrap()).unwrap()
    };
    let providers = documents(&home.path().join("out/clusterctl.yaml"))[0]["providers"].take();
    let [core, bootstrap] = [0, 1].map(|index| {
        let path = Path::new(providers[index]["url"].as_str().unwrap());
        let series = &documents(&path.with_file_name("metadata.yaml"))[0]["releaseSeries"][0];
        assert!(path.parent().unwrap().ends_with(format!("v{}.{}.0", series["major"], series["minor"])));
        documents(path)
    });
    assert_eq!(one(&core, "Namespace")["metadata"]["name"], "capi-system");
    assert_eq!(arguments(&core).last().unwrap(), "$${A}");
    assert_eq!(bootstrap, [one(&core, "Namespace").clone()]);
}
