//! A long-lived task that panics ends the process. The process is this test binary, started again.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use capstan_api::{Key, ObjectMeta};
use capstan_runtime::{ApiClient, Cache, LeaderElection, LeaseTiming, Manager, ReconcileOptions, View};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;

use crate::support::provider::GROUP;
use crate::support::{Process, Test};

/// Set for the child, to the task that is to panic.
const TASK: &str = "CAPSTAN_TEST_PANICKING_TASK";
const KUBECONFIG: &str = "CAPSTAN_TEST_KUBECONFIG";

#[derive(Clone, Debug, PartialEq, Serialize)]
struct InfraMachine {
    metadata: ObjectMeta,
}

impl<'de> Deserialize<'de> for InfraMachine {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        panic!("on purpose")
    }
}

capstan_api::resource!(InfraMachine, GROUP, "v1", "inframachines");

async fn lead(task: String, kubeconfig: &Path) {
    let (server, namespace) = ApiClient::locate(Some(kubeconfig), None).await.unwrap();
    let cache = Cache::new(server.clone(), &namespace);
    let mut manager = Manager::new(&cache, ReconcileOptions::default());
    let lease = Key::new(&namespace, &task);
    manager.add_job("test", |_fence| async move {
        assert_eq!(task, "watch", "on purpose");
        _ = View::new(&cache, Arc::new(|| {})).sync::<InfraMachine>().await;
    });
    let [lease_duration, renew_deadline, retry_period] = [60, 50, 1].map(Duration::from_secs);
    let mut election =
        LeaderElection::new(server, LeaseTiming { lease_duration, renew_deadline, retry_period });
    election.add(manager, &namespace, &lease);
    election.run(std::future::pending()).await.unwrap();
}

#[test]
fn a_panic_in_a_watch_or_among_a_leaders_controllers_ends_the_process() {
    if let (Ok(task), Ok(kubeconfig)) = (std::env::var(TASK), std::env::var(KUBECONFIG)) {
        return tokio::runtime::Runtime::new().unwrap().block_on(lead(task, kubeconfig.as_ref()));
    }
    let test = Test::prepare("", &[]);
    test.provide("InfraMachine/a", json!({}));
    for task in ["watch", "controllers"] {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("a_panic_in_a_watch_or_among_a_leaders_controllers_ends_the_process");
        command.env(TASK, task).env(KUBECONFIG, &test.manager.kubeconfig).stdout(Stdio::null());
        // A test that fails exits with 101.
        assert_eq!(Process::spawn(&mut command).wait_for_exit().code(), Some(1), "{task}");
    }
    test.finish();
}
