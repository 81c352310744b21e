//! The AWS provider's manager and its EKS controllers, with moto for AWS and a real API server for the EKS cluster.

mod account;
mod endpoint;

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use self::account::{Account, REGION};
use self::endpoint::Endpoint;
use super::controller::{self, Release};
use super::{assert_at_rest, objects_in, start_capstan};
use crate::interop::pod::Pod;
use crate::interop::site::Site;
use crate::interop::{given, items, text};
use crate::support::{Test, condition, eventually, finished_workers, patiently};

#[test]
#[ignore = "needs AWS_MANAGER, AWS_SOURCE and MOTO_SERVER"]
fn an_eks_cluster_outlives_its_tokens_and_its_pools_share_a_bootstrap_object() {
    let site = Site::start();
    let capstan = start_capstan(&site);
    let endpoint = Endpoint::start();
    let account = Account::start(&site, &endpoint);
    let _provider = start_provider(&site, &account);
    let test = site.namespace("demo");
    let manifest = account.fill_in(&fs::read_to_string("tests/providers/aws/cluster.yaml").unwrap());
    eventually(|| test.try_apply(&manifest).map_err(|(_, refusal)| refusal));
    let cloud = Cloud { test: &test, account: &account, endpoint: &endpoint };
    cloud.await_workers(3);

    let owners = || {
        let shared = test.get("EKSConfig/shared");
        let describe = |it: &Value| (text(&it["name"]).to_owned(), it["controller"] == true);
        Vec::from_iter(items(&shared["metadata"]["ownerReferences"]).iter().map(describe))
    };
    let (controllers, others): (Vec<_>, Vec<_>) = owners().into_iter().partition(|it| it.1);
    let ([(first, _)], [(second, _)]) = (&controllers[..], &others[..]) else {
        panic!("one pool should control the object, and the other own it: {:?}", owners());
    };
    for pool in test.list("MachinePool") {
        assert_eq!(pool["spec"]["template"]["spec"]["bootstrap"]["dataSecretName"], "shared");
        assert_eq!(pool["status"]["observedGeneration"], pool["metadata"]["generation"]);
    }

    // Every token that Capstan has seen so far ends, with no effect on its Node cache or on any object.
    assert_at_rest(&site, &capstan);
    let (before, writes) = (endpoint.usage(), site.writes());
    patiently(|| {
        let is_past = before.tokens.iter().all(|it| endpoint::has_expired(it));
        is_past.then_some(()).ok_or("the tokens to expire".to_owned())
    });
    assert_at_rest(&site, &capstan);
    let after = endpoint.usage();
    assert!(after.tokens.len() >= before.tokens.len() + 2, "the provider rotated no tokens");
    assert_eq!((after.node_lists, after.refusals), (before.node_lists, 0));
    // An earlier token's connection lasts only until its watch is renewed.
    eventually(|| match endpoint.usage().connections.len() {
        ..=2 => Ok(()),
        open => Err(format!("old connections to close, with {open} open")),
    });
    assert_eq!(writes.list(), [""; 0]);

    let old = test.names("Machine").into_iter().find(|it| it.starts_with("workers")).unwrap();
    let reference = json!({"infrastructureRef": {"name": "large"}});
    test.patch("MachineDeployment/workers", json!({"spec": {"template": {"spec": reference}}}));
    patiently(|| {
        cloud.boot();
        cloud.is_gone(&format!("Machine/{old}"))
    });
    cloud.await_workers(3);
    assert_eq!(
        test.list("AWSMachine").iter().filter(|it| it["spec"]["instanceType"] == "t3.large").count(),
        1
    );

    test.delete(&format!("MachinePool/{first}"));
    // No host boots meanwhile. The group replaces its terminated instance for a moment, and no cloud controller manager
    // runs here to remove the Node of that replacement, which the provider never reports.
    patiently(|| cloud.is_gone(&format!("MachinePool/{first}")));
    test.patch(&format!("MachinePool/{second}"), json!({"spec": {"replicas": 2}}));
    cloud.await_workers(3);
    assert_eq!(owners(), [(second.clone(), true)]);
    test.patch(&format!("MachinePool/{second}"), json!({"spec": {"replicas": 1}}));
    cloud.await_workers(2);
    assert_at_rest(&site, &capstan);
    assert!(!capstan.log().contains("disconnected"));

    test.delete("Cluster/demo");
    patiently(|| {
        let left = objects_in(&site, "demo");
        left.is_empty().then_some(()).ok_or(format!("the end of {left:#?}"))
    });
    account.assert_empty();
    capstan.stop();
}

fn start_provider(site: &Site, account: &Account) -> Pod {
    let variables = [
        ("AWS_B64ENCODED_CREDENTIALS", "dGVzdA=="),
        ("EXP_MACHINE_POOL", "true"),
        ("EXP_MACHINE_POOL_MACHINES", "true"),
    ];
    Release::build(site, "infrastructure-aws", &given("AWS_SOURCE").join("config/default"))
        .install(site, &variables);
    controller::run(site, "capa-system", &given("AWS_MANAGER"), |command, ports, certificates| {
        command.arg(format!("--health-addr=127.0.0.1:{}", ports.health));
        command.arg(format!("--webhook-port={}", ports.webhook));
        command.arg("--webhook-cert-dir").arg(certificates);
        command.args(["--leader-elect=false", "--diagnostics-address=0", "--wait-infra-period=5s"]);
        // Each sync puts a new token into the kubeconfig.
        command.arg("--sync-period=20s");
        // Unlike the provider's own flag, this variable covers every service.
        command.env("AWS_ENDPOINT_URL", &account.url).env("AWS_EC2_METADATA_DISABLED", "true");
        command
            .env("AWS_ACCESS_KEY_ID", "test")
            .env("AWS_SECRET_ACCESS_KEY", "test")
            .env("AWS_REGION", REGION);
    })
}

struct Cloud<'a> {
    test: &'a Test,
    account: &'a Account,
    endpoint: &'a Endpoint,
}

impl Cloud<'_> {
    /// Waits until the Cluster is finished, and its Machines, instances and Nodes are the same `count` hosts.
    fn await_workers(&self, count: usize) {
        patiently(|| {
            let instances = self.boot();
            let (cluster, nodes) = (self.test.get("Cluster/demo"), self.endpoint.provider_ids());
            let id = |it: &Value| it["spec"]["providerID"].as_str().unwrap_or_default().to_owned();
            let machines = BTreeSet::from_iter(self.test.list("Machine").iter().map(id));
            let is_finished = finished_workers(&cluster) == Some(count as u64)
                && condition(&cluster, "RollingOut")["status"] == "False"
                && instances.len() == count
                && [&machines, &nodes] == [&instances; 2];
            let hosts = format!("instances {instances:?}, Machines {machines:?} and Nodes {nodes:?}");
            is_finished
                .then_some(())
                .ok_or(format!("{count} workers, with {hosts} in {:#}", cluster["status"]))
        });
    }

    fn is_gone(&self, object: &str) -> Result<(), String> {
        self.test.try_get(object).map_or(Ok(()), |it| Err(format!("the end of {object}: {:#}", it["status"])))
    }

    /// Returns the provider IDs of the running instances.
    fn boot(&self) -> BTreeSet<String> {
        let instances = self.account.instances();
        instances.iter().for_each(|id| self.endpoint.register(id));
        instances
    }
}
