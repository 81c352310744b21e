//! A fleet changes hands twice while a lifecycle hook blocks one Cluster's upgrade, and while another Cluster's Machines
//! are being updated in place. Both managers call the sandbox's example extension.

use capstan_api::names::annotation;
use serde_json::{Value, json};

use super::fleet::Fleet;
use super::site::Site;
use super::text;
use crate::support::extension::{Reply, Server, plain_tls};
use crate::support::{condition, eventually};

const DEPLOYMENT: &str = "MachineDeployment/plain-web";
const TARGET: &str = "v1.35.0";

/// The Machines about which UpdateMachine has been called, in order.
fn updated(extension: &Server) -> Vec<String> {
    let name = |request: &Value| text(&request["desired"]["machine"]["metadata"]["name"]).to_owned();
    let mut names = Vec::from_iter(extension.calls("UpdateMachine").iter().map(|call| name(&call.request)));
    names.dedup();
    names
}

/// Plays the providers until `is_done`.
#[track_caller]
fn provide_until(fleet: &Fleet, awaited: &str, is_done: impl Fn() -> bool) {
    eventually(|| {
        fleet.provide();
        is_done().then_some(()).ok_or(awaited.to_owned())
    });
}

fn set_release_hold(fleet: &Fleet, value: &Value) {
    for cluster in ["Cluster/plain", "Cluster/classy"] {
        fleet.test.patch(cluster, json!({"metadata": {"annotations": {annotation::RELEASE_HOLD: value}}}));
    }
}

#[test]
#[ignore = "needs upstream's programs"]
fn a_blocked_upgrade_and_an_update_in_place_carry_on_under_each_manager() {
    let site = Site::start_with_extension_gates();
    let upstream = site.install_upstream();
    let fleet = Fleet::build(&site);
    let (test, machines) = (&fleet.test, fleet.test.names("Machine"));
    let extension = Server::start(test, &json!({}), plain_tls);
    test.apply(extension.manifest());
    test.wait_condition(&extension.config, "Discovered", "True");
    for hook in ["BeforeControlPlaneUpgrade", "BeforeWorkersUpgrade", "UpdateMachine"] {
        extension.set(hook, Reply::blocking(2, "not yet"));
    }
    let is_asked_again = |hook: &str| _ = extension.wait_for_calls(hook, extension.calls(hook).len() + 2);

    test.patch("Cluster/classy", json!({"spec": {"topology": {"version": TARGET}}}));
    let mut template = test.get("KubeadmConfigTemplate/plain");
    template["metadata"] = json!({"name": "motd"});
    template["spec"]["template"]["spec"]["files"] = json!([{"path": "/etc/motd", "content": "Hello"}]);
    test.apply(template);
    let rollout = json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 1}}});
    let spec =
        json!({"rollout": rollout, "template": {"spec": {"bootstrap": {"configRef": {"name": "motd"}}}}});
    test.patch(DEPLOYMENT, json!({"spec": spec}));
    ["BeforeControlPlaneUpgrade", "UpdateMachine"].into_iter().for_each(is_asked_again);

    let capstan = site.replace(upstream);
    is_asked_again("UpdateMachine");
    // Any rollout that is under way holds an inherited Cluster, until its user agrees to it.
    test.wait_condition("Cluster/plain", "TakeOverHeld", "True");
    set_release_hold(&fleet, &json!("true"));
    is_asked_again("BeforeControlPlaneUpgrade");
    extension.reset("BeforeControlPlaneUpgrade");
    let second =
        machines.iter().find(|it| it.starts_with("plain-web") && !updated(&extension).contains(it)).unwrap();
    extension.set("UpdateMachine", Reply::PatchedFor(second.clone(), json!({"retryAfterSeconds": 2})));
    provide_until(&fleet, "the next steps", || {
        updated(&extension).len() == 2 && !extension.calls("BeforeWorkersUpgrade").is_empty()
    });

    set_release_hold(&fleet, &Value::Null);
    let upstream = site.reinstall_upstream(capstan);
    ["BeforeWorkersUpgrade", "UpdateMachine"].into_iter().for_each(is_asked_again);
    extension.reset("UpdateMachine");
    test.wait(DEPLOYMENT, |it| {
        it["status"]["upToDateReplicas"] == 2 && condition(it, "RollingOut")["status"] == "False"
    });
    assert_eq!((test.names("Machine"), updated(&extension).len()), (machines, 2));

    extension.reset("BeforeWorkersUpgrade");
    let is_upgrading = |deployment: &Value| deployment["spec"]["template"]["spec"]["version"] == TARGET;
    provide_until(&fleet, "the workers' upgrade", || test.list("MachineDeployment").iter().any(is_upgrading));
    assert_eq!(
        extension.lifecycle_history(),
        [
            "BeforeClusterUpgrade v1.34.3 v1.35.0",
            "BeforeControlPlaneUpgrade v1.34.3 v1.35.0",
            "AfterControlPlaneUpgrade v1.35.0",
            "BeforeWorkersUpgrade v1.34.3 v1.35.0",
        ]
    );
    upstream.stop();
}
