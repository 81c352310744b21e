//! The example cluster's whole life.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use super::{rollout, upgrade};
use crate::support::scratch::{Scratch, fail, succeed};
use crate::support::{eventually, management, signal};

/// The example cluster of a running sandbox.
struct Demo<'a> {
    scratch: &'a Scratch,
    kubeconfig: PathBuf,
}

impl<'a> Demo<'a> {
    fn of(scratch: &'a Scratch) -> Self {
        Self { scratch, kubeconfig: scratch.kubeconfig_of("demo") }
    }

    /// The number of Nodes, if they are all Ready and are those of the Machines.
    fn ready_nodes(&self) -> Result<usize, String> {
        let ready = r#"get nodes -o=jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}"#;
        let ready = self.scratch.kubectl(&self.kubeconfig, ready);
        let ids = |listed: String| listed.split_whitespace().map(str::to_owned).collect::<BTreeSet<_>>();
        let nodes = ids(self.scratch.kubectl(&self.kubeconfig, "get nodes -o=jsonpath={..spec.providerID}"));
        let machines = ids(self.scratch.manage("get machines -o=jsonpath={..spec.providerID}"));
        let is_settled = nodes == machines && ready.matches("True").count() == nodes.len();
        is_settled
            .then_some(nodes.len())
            .ok_or(format!("Nodes {nodes:?} ({ready}) to match Machines {machines:?}"))
    }

    fn scale(&self, object: &str, replicas: usize, nodes: usize) {
        self.scratch.manage(&format!("scale {object} --replicas={replicas}"));
        self.scratch.manage(&format!(
            "wait {object} --timeout=4m --for=jsonpath={{.status.readyReplicas}}={replicas}"
        ));
        eventually(|| {
            self.ready_nodes()
                .and_then(|count| (count == nodes).then_some(()).ok_or(format!("{nodes} Nodes")))
        });
    }

    fn etcd_voters(&self) -> usize {
        let name = "get machines -l cluster.x-k8s.io/control-plane -o=jsonpath={.items[0].metadata.name}";
        let host = self.scratch.dir.join("clusters/default.demo/machines").join(self.scratch.manage(name));
        let spec: Value = serde_json::from_slice(&fs::read(host.join("host.json")).unwrap()).unwrap();
        let etcdctl = |arguments: &str| {
            let mut etcdctl = Command::new(management().bin_dir.join("etcdctl"));
            etcdctl.current_dir(host.join("root/etc/kubernetes/pki/etcd"));
            etcdctl.args([
                "--cacert=ca.crt",
                "--cert=healthcheck-client.crt",
                "--key=healthcheck-client.key",
            ]);
            etcdctl.args(["--command-timeout=1m", "--endpoints", spec["sockets"]["etcd"].as_str().unwrap()]);
            succeed(etcdctl.args(arguments.split(' ')))
        };
        etcdctl("endpoint health --cluster");
        let list: Value = serde_json::from_str(&etcdctl("member list -w json")).unwrap();
        list["members"].as_array().unwrap().iter().filter(|member| member["isLearner"] != true).count()
    }

    /// The audit log's lines for the manager and the provider, once there has been no new one for `calm`.
    fn writes_at_rest(&self, calm: Duration) -> Vec<String> {
        let read = || -> Vec<String> {
            let log = fs::read_to_string(self.scratch.dir.join("management/audit.log")).unwrap();
            let users = ["system:serviceaccount:capi-system:capi-manager", "capstan-local-provider"];
            let is_theirs =
                |line: &&str| users.iter().any(|user| line.contains(&format!(r#""username":"{user}""#)));
            log.lines().filter(is_theirs).map(str::to_owned).collect()
        };
        eventually(|| {
            let before = read();
            std::thread::sleep(calm);
            let after = read();
            (after.len() == before.len())
                .then_some(before)
                .ok_or(format!("writes to stop: {:?}", after.last()))
        })
    }
}

#[test]
fn the_example_is_created_survives_restarts_scales_rolls_and_is_deleted() {
    // The other tests' sandbox runs beside this one.
    management();
    let scratch = Scratch::new();
    assert!(succeed(&mut scratch.sandbox("up")).contains("capstan kubeconfig demo"));
    scratch.manage("wait cluster/demo --for=condition=Available --timeout=0");
    let demo = Demo::of(&scratch);
    assert_eq!(demo.ready_nodes(), Ok(3));
    let labelled = |label: &str| scratch.kubectl(&demo.kubeconfig, &format!("get nodes -o name -l {label}"));
    assert_eq!(labelled("pool=demo-workers").lines().count(), 2);
    assert_eq!(labelled("node-role.kubernetes.io/control-plane").lines().count(), 1);

    let converged = demo.writes_at_rest(Duration::from_secs(3));
    assert!(converged.iter().any(|line| line.contains("capi-manager")));
    let skip = r#"patch kubeadmcontrolplane/demo --type=merge --patch={"spec":{"version":"v1.36.0"}}"#;
    let refusal = fail(&mut scratch.kubectl_command(&scratch.dir.join("kubeconfig"), skip));
    assert!(refusal.contains("spec.version"), "{refusal}");
    let before = scratch.status()["processes"].take();
    let controllers = ["management/manager", "management/provider"];
    controllers.iter().for_each(|name| signal("KILL", before[name].as_u64().unwrap()));
    assert_eq!(labelled("pool=demo-workers").lines().count(), 2);
    succeed(&mut scratch.sandbox("up"));
    let after = scratch.status()["processes"].take();
    for (name, id) in before.as_object().unwrap() {
        assert_eq!(after[name].as_u64().unwrap() != *id, controllers.contains(&name.as_str()), "{name}");
    }
    // Longer than a kubelet's heartbeat and a probe of the workload cluster.
    assert_eq!(demo.writes_at_rest(Duration::from_secs(11))[converged.len()..], [""; 0]);

    let is_helper = |name: &str| name.ends_with("/agent") || name.ends_with("/balancer");
    for (_, id) in after.as_object().unwrap().iter().filter(|(name, _)| is_helper(name)) {
        signal("KILL", id.as_u64().unwrap());
    }
    scratch.manage(r#"wait localmachines --all --for=jsonpath={.status.conditions[?(@.type=="Ready")].reason}=PoweredOff"#);
    for machine in scratch.manage("get localmachines -o=jsonpath={.items[*].metadata.name}").split(' ') {
        scratch.power_on(machine);
    }
    eventually(|| {
        let now = scratch.status()["processes"].take();
        let mut all = after.as_object().unwrap().iter();
        let lagging = all.find(|(name, id)| now[name].is_null() || (now[name] != **id) != is_helper(name));
        lagging.map_or(Ok(()), |(name, _)| Err(format!("agents and the balancer alone to restart: {name}")))
    });

    demo.scale("machinepool/demo-workers", 4, 5);
    demo.scale("machinepool/demo-workers", 1, 2);
    // This is not a test of its own, because a second sandbox would take as long again to start.
    rollout::keeps_to_the_budget_and_the_surge(&scratch, &demo.kubeconfig);
    assert_eq!(demo.ready_nodes(), Ok(7));
    demo.scale("kubeadmcontrolplane/demo", 3, 9);
    assert_eq!(demo.etcd_voters(), 3);
    let zones =
        scratch.manage("get machines -l cluster.x-k8s.io/control-plane -o=jsonpath={..status.failureDomain}");
    assert_eq!(zones.split(' ').collect::<BTreeSet<_>>(), ["zone-a", "zone-b", "zone-c"].into());
    upgrade::a_dead_member_is_replaced_once_it_is_marked(&scratch);
    assert_eq!(demo.etcd_voters(), 3);

    // The budget is still there, and must not hold this up.
    scratch.manage("delete cluster demo --timeout=2m");
    assert_eq!(fs::read_dir(scratch.dir.join("clusters")).unwrap().count(), 0);
    assert_eq!(scratch.processes().len(), 5, "{:#?}", scratch.processes());
    eventually(|| {
        let left = scratch.manage("get cluster-api,secrets,configmaps -o name");
        left.is_empty().then_some(()).ok_or(format!("these to go: {left}"))
    });

    for log in controllers {
        let log = fs::read_to_string(scratch.dir.join(format!("{log}.log"))).unwrap();
        assert!(!log.is_empty());
        for line in log.lines() {
            assert_ne!(serde_json::from_str::<Value>(line).unwrap()["level"], "ERROR", "{line}");
        }
    }
    succeed(&mut scratch.sandbox("down"));
    assert_eq!(scratch.processes(), [""; 0]);
    assert!(!scratch.dir.exists());
}
