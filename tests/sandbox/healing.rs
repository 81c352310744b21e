//! The sample health check, on workers whose kubelets really stop.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::scratch::{Scratch, succeed};
use crate::support::{CAPSTAN, condition, management};

/// The example with four workers and the sample health check. `edit` changes the example's text.
fn example(edit: impl Fn(String) -> String) -> Scratch {
    management();
    let scratch = Scratch::new();
    succeed(&mut scratch.sandbox("up --no-example"));
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/samples");
    let demo = fs::read_to_string(samples.join("demo.yaml")).unwrap().replace("replicas: 2", "replicas: 4");
    fs::write(scratch.root.join("demo.yaml"), edit(demo)).unwrap();
    for file in [scratch.root.join("demo.yaml"), samples.join("health-check.yaml")] {
        succeed(scratch.kubectl_command(&scratch.dir.join("kubeconfig"), "apply -f").arg(file));
    }
    wait(&scratch, |check| check["status"]["currentHealthy"] == 4);
    scratch
}

#[track_caller]
fn wait(scratch: &Scratch, is_done: impl Fn(&Value) -> bool) -> Value {
    let deadline = Instant::now() + Duration::from_mins(8);
    loop {
        let check: Value =
            serde_json::from_str(&scratch.manage("get machinehealthcheck demo-workers -o json")).unwrap();
        if is_done(&check) {
            return check;
        }
        assert!(Instant::now() < deadline, "timed out at {:#}", check["status"]);
        std::thread::sleep(Duration::from_millis(500));
    }
}

fn targets(check: &Value) -> BTreeSet<String> {
    serde_json::from_value(check["status"]["targets"].clone()).unwrap_or_default()
}

fn power_off(scratch: &Scratch, name: &str) {
    succeed(&mut scratch.sandbox(&format!("power-off {name}")));
}

fn one_dead_worker_is_replaced(scratch: &Scratch) {
    let before = targets(&wait(scratch, |_| true));
    let dead = before.first().unwrap();
    power_off(scratch, dead);
    let after =
        targets(&wait(scratch, |it| !targets(it).contains(dead) && it["status"]["currentHealthy"] == 4));
    assert_eq!(Vec::from_iter(before.difference(&after)), [dead]);
}

/// Returns the three that are held.
fn one_of_four_dead_workers_is_replaced_and_the_rest_outlast_its_failure(
    scratch: &Scratch,
) -> BTreeSet<String> {
    let all = targets(&wait(scratch, |_| true));
    all.iter().for_each(|name| power_off(scratch, name));
    let probing = targets(&wait(scratch, |it| {
        it["status"]["currentHealthy"] == 1 && targets(it).len() == 4 && targets(it) != all
    }));
    let (held, new) = (&probing & &all, &probing - &all);
    assert_eq!(held.len(), 3);

    let new = new.first().unwrap();
    power_off(scratch, new);
    let check = wait(scratch, |check| !targets(check).contains(new));
    assert!(targets(&check).is_superset(&held), "{check:#}");
    assert_eq!(condition(&check, "RemediationHeld")["reason"], "Outage");
    let mut describe = Command::new(CAPSTAN);
    let described =
        succeed(describe.args(["describe", "demo"]).env("KUBECONFIG", scratch.dir.join("kubeconfig")));
    assert!(
        described.split_whitespace().collect::<String>().contains("holdsitsrepair:Outage"),
        "{described}"
    );
    let gone =
        scratch.manage("get machines -o=jsonpath={.items[?(@.metadata.deletionTimestamp)].metadata.name}");
    assert!(held.iter().all(|name| !gone.contains(name)), "{gone}");
    held
}

fn assert_no_error(scratch: &Scratch) {
    let log = fs::read_to_string(scratch.dir.join("management/manager.log")).unwrap();
    assert_eq!(log.lines().find(|line| line.contains(r#""level":"ERROR""#)), None);
}

#[test]
fn when_every_worker_stops_one_is_replaced_and_the_rest_are_held() {
    let sooner = "clusterConfiguration:\n      controllerManager:\n        extraArgs: [{name: node-monitor-grace-period, value: 25s}]";
    let scratch = example(|text| text.replace("clusterConfiguration:", sooner));
    one_of_four_dead_workers_is_replaced_and_the_rest_outlast_its_failure(&scratch);
    assert_no_error(&scratch);
}

mod long {
    use super::*;

    #[test]
    #[ignore = "takes minutes"]
    fn a_dead_worker_is_replaced_and_four_are_once_a_replacement_has_stayed_healthy() {
        let scratch = example(|text| text);
        one_dead_worker_is_replaced(&scratch);
        let held = one_of_four_dead_workers_is_replaced_and_the_rest_outlast_its_failure(&scratch);
        wait(&scratch, |check| check["status"]["currentHealthy"] == 4 && targets(check).is_disjoint(&held));
        assert_no_error(&scratch);
    }
}
