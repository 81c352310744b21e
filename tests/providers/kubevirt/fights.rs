//! Both providers undo a part of what a class declares.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::kamaji::Kamaji;
use super::{CLUSTER, Stage};
use crate::interop::items;
use crate::interop::site::{BOOTSTRAP, Site};
use crate::providers::start_capstan;
use crate::support::{condition, patiently};

const CONFLICT: &str = "FieldConflict";
const CONTESTED: [&str; 2] = ["KamajiControlPlane", "KubevirtCluster"];
const EMPTY_LISTS: [&str; 7] = [
    "/apiServer/extraArgs",
    "/apiServer/extraVolumeMounts",
    "/controllerManager/extraArgs",
    "/scheduler/extraArgs",
    "/deployment/extraContainers",
    "/deployment/extraVolumes",
    "/deployment/tolerations",
];

#[test]
#[ignore = "needs the KubeVirt and Kamaji providers"]
fn dropped_lists_cost_no_write_and_an_overwritten_key_secret_is_reported() {
    let stage = Stage::start(start_capstan);
    let (kamaji, test) = (Kamaji::start(&stage.site), &stage.test);
    let (class, cluster) = include_str!("fights.yaml").rsplit_once("---").unwrap();
    test.apply(class);
    let (kept, start) = (stage.inventory(), Instant::now());
    test.apply(cluster);
    let machines = stage.await_workers(&kamaji, 1, &[]);
    let fleet =
        || ["KubevirtMachineTemplate", "KubeadmConfigTemplate", "MachineSet"].map(|it| test.names(it));
    let before = fleet();

    // Kamaji's provider writes the whole object back from its types, which leave out empty lists.
    let control_plane = stage.referent("controlPlaneRef");
    let (template, live) = (test.get("KamajiControlPlaneTemplate/demo"), test.get(&control_plane));
    for list in EMPTY_LISTS {
        assert_eq!(template["spec"]["template"]["spec"].pointer(list), Some(&json!([])), "{list}");
        assert_eq!(live["spec"].pointer(list), None, "{list}");
    }

    // The user's Secret has no private key, so KubeVirt's provider points the field at a Secret of its own.
    let infrastructure = stage.referent("infrastructureRef");
    let message = format!(
        r#"* {}: field manager "manager" keeps reverting spec.sshKeys.dataSecretName"#,
        infrastructure.replace('/', " ")
    );
    assert_eq!(test.wait_condition(CLUSTER, CONFLICT, "True")["message"], message);
    test.wait_condition(CLUSTER, "TopologyReconciled", CONFLICT);

    // All else goes on.
    stage.edit_workers(json!({"replicas": 2}));
    let scaled = stage.await_workers(&kamaji, 2, &[]);
    assert!(scaled.contains(&machines[0]), "{machines:?} became {scaled:?}");
    sleep(Duration::from_secs(120).saturating_sub(start.elapsed()));
    let writes = CONTESTED.map(|kind| stage.writes_to(kind));
    println!("Writes in {:.0?}, creation included: {writes:#?}", start.elapsed());
    assert!(writes[0].len() == 1 && writes[1].len() <= 10, "{writes:#?}");
    assert_eq!(test.list("Event").iter().filter(|event| event["reason"] == CONFLICT).count(), 1);

    let no_names = json!({"spec": {"template": {"spec": {"network": {"certSANs": []}}}}});
    assert_eq!(live["spec"]["network"]["certSANs"], json!(["api.example.com"]));
    test.patch("KamajiControlPlaneTemplate/demo", no_names);
    test.wait_field(&control_plane, "/spec/network/certSANs", Value::Null);

    // With a whole key pair, the provider accepts the next retry.
    test.patch("Secret/keys", json!({"stringData": {"key": "not used"}}));
    patiently(|| {
        let conflict = condition(&test.get(CLUSTER), CONFLICT).clone();
        (conflict["status"] == "False").then_some(()).ok_or(format!("the end of {conflict}"))
    });
    assert_eq!(test.get(&infrastructure)["spec"]["sshKeys"]["dataSecretName"], "keys");
    test.wait_condition(CLUSTER, "TopologyReconciled", "ReconcileSucceeded");
    assert_eq!((fleet(), test.names("Machine")), (before, scaled.clone()));

    stage.use_machine_template("large");
    stage.await_workers(&kamaji, 2, &scaled);
    for vm in test.list("VirtualMachine") {
        assert_eq!(vm["spec"]["template"]["spec"]["domain"]["cpu"]["cores"], 8);
    }
    stage.restart_at_rest().finish(&kept);
}

#[test]
#[ignore = "needs the KubeVirt and Kamaji providers, and upstream's managers"]
fn a_take_over_calms_both_fights_and_replaces_no_machine() {
    let stage = Stage::start(Site::install_upstream);
    let kamaji = Kamaji::start(&stage.site);
    // Upstream's bootstrap manager reads the control plane, and this release of the provider grants it no right to.
    stage.site.kubectl("create role reader --verb=get,list,watch --resource=kamajicontrolplanes");
    stage.site.kubectl(&format!(
        "create rolebinding reader --role=reader --group=system:serviceaccounts:{BOOTSTRAP}-system"
    ));
    let (class, cluster) = include_str!("fights.yaml").rsplit_once("---").unwrap();
    stage.test.apply(class);
    let kept = stage.inventory();
    stage.test.apply(cluster);
    let machines = stage.await_workers(&kamaji, 1, &[]);
    let upstreams = writes_in_a_minute(&stage);
    assert!(upstreams.iter().all(|&count| count > 10), "upstream's managers do not fight: {upstreams:?}");

    let Stage { test, managers, audit, _provider, site } = stage;
    let stage = Stage { managers: site.replace(managers), test, audit, _provider, site };
    // The provider has had the last word, and Capstan asks before it changes an inherited object.
    let held = stage.test.wait_condition(CLUSTER, "TakeOverHeld", "TopologyChange")["message"].to_string();
    assert!(held.contains("KubevirtCluster") && !held.contains("KamajiControlPlane"), "{held}");
    let control_plane = stage.referent("controlPlaneRef");
    let (inherited, written) = (stage.test.get(&control_plane), stage.writes_to(CONTESTED[0]).len());
    stage.site.kubectl("annotate cluster demo capstan.cluster.x-k8s.io/release-hold=true");
    stage.test.wait_condition(CLUSTER, CONFLICT, "True");
    let capstans = writes_in_a_minute(&stage);
    println!("Writes in a minute to {CONTESTED:?}: {upstreams:?} by upstream, {capstans:?} by Capstan");
    assert!(capstans[0] == 0 && capstans[1] <= 3, "{capstans:?}");

    // Capstan applies the owner reference, which upstream patches in. Taking that field up costs one write.
    let live = stage.test.get(&control_plane);
    assert_eq!([&inherited, &live].map(applies_its_owner), [false, true], "{inherited:#}\n{live:#}");
    assert_eq!(stage.writes_to(CONTESTED[0]).len(), written + 1);
    assert_eq!(live["spec"], inherited["spec"]);
    assert_eq!(stage.await_workers(&kamaji, 1, &[]), machines);
    stage.finish(&kept);
}

fn writes_in_a_minute<Managers>(stage: &Stage<Managers>) -> [usize; 2] {
    let before = CONTESTED.map(|kind| (kind, stage.writes_to(kind).len()));
    sleep(Duration::from_secs(60));
    before.map(|(kind, count)| stage.writes_to(kind).len() - count)
}

fn applies_its_owner(object: &Value) -> bool {
    items(&object["metadata"]["managedFields"]).iter().any(|record| {
        record["operation"] == "Apply" && record["fieldsV1"]["f:metadata"]["f:ownerReferences"].is_object()
    })
}
