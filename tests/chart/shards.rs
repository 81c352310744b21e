//! One release with two shards, as Helm installs it. Its Clusters are the simulated provider's, and their class is in a
//! namespace that no shard selects.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::CHART;
use super::site::{HOME, Pod, Site};
use crate::simulator::{self, Provider};
use crate::support::{Test, condition, eventually, provider};

const QUICK_LEASES: [&str; 1] = ["--leader-elect-retry-period=300ms"];
const SHARDS: &str = r#"--set-json=shards=[
    {"name": "a", "namespaceSelector": "shard in (a, both)"}, {"name": "b", "namespaceSelector": "shard in (b, both)"}
]"#;

fn helm(site: &Site, verb: &str, values: &[&str]) {
    site.helm(HOME, &[&[verb, "capstan", CHART, "--set=metrics.insecure=true"], values].concat());
}

fn label(tenant: &Test, shard: impl Into<Value>) {
    tenant.patch(
        &format!("Namespace/{}", tenant.namespace),
        json!({"metadata": {"labels": {"shard": shard.into()}}}),
    );
}

fn declare(tenant: &Test, replicas: usize) {
    let workers = json!({"machineDeployments": [{"class": "worker", "name": "a", "replicas": replicas}]});
    let class = json!({"name": "standard", "namespace": "classes"});
    tenant.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster",
        "metadata": {"name": "demo", "labels": {"tenant": tenant.namespace}},
        "spec": {"topology": {"classRef": class, "version": "v1.34.3", "workers": workers}},
    }));
}

fn apply_class(classes: &Test, size: &str) {
    classes.apply(include_str!("../fleet/class.yaml").replace("$SIZE", size));
}

/// Returns the names of the Machines.
#[track_caller]
fn wait_for_hosts(tenant: &Test, count: usize, size: &str) -> Vec<String> {
    eventually(|| {
        let sizes = Vec::from_iter(tenant.list("InfraMachine").iter().map(|it| it["spec"]["size"].clone()));
        let machines = tenant.list("Machine");
        let is_up = machines.len() == count
            && machines.iter().all(|it| condition(it, "Available")["status"] == "True");
        (is_up && sizes == vec![size; count])
            .then_some(())
            .ok_or(format!("{count} {size} hosts, not {sizes:?}"))
    });
    tenant.names("Machine")
}

/// The shard has cached, and is connected to, the Clusters of these namespaces and no others.
#[track_caller]
fn wait_for_namespaces(shard: &Pod, expected: &[&str]) {
    for start in ["capi_cluster_info{namespace=\"", "capi_cluster_cache_connection_up{cluster_namespace=\""] {
        eventually(|| {
            let metrics = shard.metrics();
            let mut found =
                Vec::from_iter(metrics.lines().filter_map(|it| it.strip_prefix(start)?.split('"').next()));
            found.sort_unstable();
            (found == expected).then_some(()).ok_or(format!("{start} for {expected:?}, not {found:?}"))
        });
    }
}

#[track_caller]
fn wait_for_report(coordinator: &Pod, tenant: &Test, reason: &str) {
    let series = format!(
        r#"capstan_shard_misassigned_clusters{{cluster_namespace="{}",reason="{reason}"}} 1"#,
        tenant.namespace
    );
    eventually(|| coordinator.metrics().contains(&series).then_some(()).ok_or(series.clone()));
    eventually(|| {
        tenant.list("Event").into_iter().find(|it| it["reason"] == reason).ok_or(reason.to_owned())
    });
}

fn start_provider(site: &Site, runtime: &Runtime) -> Arc<Provider> {
    site.0.install(&provider::crds());
    let role = json!({
        "metadata": {"name": "provider", "labels": {"cluster.x-k8s.io/aggregate-to-manager": "true"}},
        "rules": [{"apiGroups": [provider::GROUP], "resources": ["*"], "verbs": ["*"]}],
    });
    site.create("/apis/rbac.authorization.k8s.io/v1/clusterroles", &role).unwrap();
    let may_list = || site.may(HOME, &format!("list inframachines.{} /", provider::GROUP));
    eventually(|| may_list().then_some(()).ok_or("aggregation".to_owned()));
    runtime.block_on(async { Provider::start(simulator::connect(&site.0.kubeconfig).await).await })
}

#[test]
fn two_shards_share_a_class_and_a_plan_and_hand_namespaces_over_without_replacing_a_machine() {
    let (site, runtime) = (Site::start(), Runtime::new().unwrap());
    helm(&site, "install", &[]);
    let _provider = start_provider(&site, &runtime);
    let whole = site.run_manager_with(HOME, &QUICK_LEASES);
    let [classes, one, two] = ["classes", "one", "two"].map(|name| Test::within(&site.0, name));
    site.assert_works("default", "unlabelled");
    apply_class(&classes, "small");
    classes.wait_condition("ClusterClass/standard", "VariablesReady", "True");
    declare(&one, 1);
    let first = wait_for_hosts(&one, 1, "small");

    // In a rolling update, the shards start while the manager of the whole fleet still leads.
    label(&one, "a");
    helm(&site, "upgrade", &[SHARDS]);
    let [a, b] = ["a", "b"].map(|name| site.run_shard(name, &QUICK_LEASES));
    [&a, &b].iter().for_each(|shard| shard.wait_for_log("which is not the shard's coordinator"));
    whole.stop();
    let coordinator = site.run_manager_with(HOME, &QUICK_LEASES);
    declare(&two, 1);
    wait_for_report(&coordinator, &two, "NoShard");
    assert_eq!(two.get("Cluster/demo")["status"], Value::Null);
    label(&two, "b");
    wait_for_hosts(&two, 1, "small");
    wait_for_namespaces(&a, &["one"]);
    wait_for_namespaces(&b, &["two"]);
    wait_for_namespaces(&coordinator, &[]);
    // The alert for a shard that is down joins these two.
    assert!(coordinator.metrics().contains(r#"capstan_shard_info{name="capstan-shard-a"} 1"#));
    assert!(a.metrics().contains(r#"leader_election_master_status{name="capstan-shard-a"} 1"#));
    assert_eq!(one.names("Machine"), first);

    // One plan orders Clusters of both shards, and a Cluster that waits for its wave still does so after a move.
    let waves = json!([
        {"name": "canary", "clusterSelector": {"matchLabels": {"tenant": "two"}}},
        {"name": "rest", "needsApproval": true},
    ]);
    classes.apply(json!({
        "apiVersion": "capstan.cluster.x-k8s.io/v1alpha1", "kind": "RolloutPlan", "metadata": {"name": "standard"},
        "spec": {"className": "standard", "settle": "1s", "waves": waves},
    }));
    for tenant in [&one, &two] {
        tenant.wait("ClusterRecord/demo", |it| it["spec"]["admission"]["succeededAt"].is_string());
    }
    apply_class(&classes, "large");
    let second = wait_for_hosts(&two, 1, "large");
    one.wait_condition("Cluster/demo", "RolloutWaiting", "WaitingForApproval");
    // The namespace moves in the middle of a scale-up.
    declare(&one, 4);
    eventually(|| (one.names("Machine").len() > 1).then_some(()).ok_or("a new Machine".to_owned()));
    label(&one, "b");
    wait_for_namespaces(&a, &[]);
    wait_for_namespaces(&b, &["one", "two"]);
    let scaled = wait_for_hosts(&one, 4, "small");
    assert!(scaled.contains(&first[0]), "{scaled:?}");

    label(&one, "both");
    wait_for_report(&coordinator, &one, "SeveralShards");
    wait_for_namespaces(&a, &[]);
    assert_eq!([one.names("Machine"), two.names("Machine")], [scaled.clone(), second.clone()]);

    // A shard that is gone cannot give up its claims.
    b.stop();
    [&one, &two].iter().for_each(|tenant| label(tenant, "a"));
    wait_for_namespaces(&a, &["one", "two"]);
    assert_eq!([one.names("Machine"), two.names("Machine")], [scaled, second]);
    eventually(|| {
        let metrics = coordinator.metrics();
        let mut reported = metrics.lines().filter(|it| it.starts_with("capstan_shard_misassigned_clusters"));
        reported.find(|it| !it.contains(r#""default""#)).map_or(Ok(()), |it| Err(format!("the end of {it}")))
    });
    declare(&one, 1);
    let (code, said) = crate::plan::capstan(&classes, &["rollout", "approve", "standard", "--wave", "rest"]);
    assert_eq!(code, 0, "{said}");
    wait_for_hosts(&one, 1, "large");
    classes.wait_condition("RolloutPlan/standard", "Completed", "True");

    two.delete("Cluster/demo");
    two.wait_gone("Cluster/demo");
    label(&two, Value::Null);
    let home = Test::within(&site.0, HOME);
    home.wait_gone("Lease/capstan-namespace-two");
    assert_eq!(home.get("Lease/capstan-namespace-one")["spec"]["holderIdentity"], "a");
    assert!(!a.log().contains("ERROR") && !a.log().contains("forbidden"), "{}", a.log());

    // Any other manager would act in the shard's namespaces too.
    coordinator.stop();
    let lease = json!({"spec": {"holderIdentity": "upstream", "leaseDurationSeconds": 15}});
    home.patch("Lease/kubeadm-control-plane-manager-leader-election-capi", lease);
    a.wait_for_log("lost Lease");
    assert_eq!(a.wait_for_exit().code(), Some(1));
}
