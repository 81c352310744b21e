//! One namespace cannot keep the workers from another, and a namespace that is being deleted causes no error.

use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::Conditions;
use capstan_api::{MetaExt, ObjectMeta};
use capstan_controllers::shared::{Controller, ControllerGroup};
use capstan_runtime::{Manager, Plan, ReconcileError, ReconcileOptions, View};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Reader, Status};
use crate::support::provider::{GROUP, crd};
use crate::support::{Test, eventually, management};
use crate::topology::{self, CLUSTER, CONTROLLERS};

/// A kind of its own, since its controller watches every namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Chore {
    metadata: ObjectMeta,
    #[serde(default)]
    status: Status,
}

capstan_api::resource!(Chore, GROUP, "v1", "chores");

/// Records the objects whose reconcile has started. None ever ends.
struct Stuck(Arc<Mutex<Vec<String>>>);

impl Controller for Stuck {
    type Object = Chore;
    const NAME: &'static str = "stuck";

    async fn reconcile(&self, _: &View, chore: &Arc<Chore>) -> Result<Plan<Chore>, ReconcileError> {
        self.0.lock().push(chore.metadata.name().to_owned());
        std::future::pending().await
    }

    fn conditions(chore: &mut Chore) -> &mut Conditions {
        &mut chore.status.conditions
    }
}

#[test]
fn a_namespace_with_a_backlog_that_hangs_takes_neither_every_worker_nor_every_turn() {
    const BACKLOG: usize = 160;
    management().install(&[crd("Chore")]);
    let (busy, other) = (Test::prepare("", &[]), Test::prepare("", &[]));
    std::fs::write(&busy.manager.kubeconfig, busy.kubeconfig("everywhere")).unwrap();
    (0..BACKLOG).for_each(|number| busy.provide(&format!("Chore/busy-{number}"), json!({})));

    // With few workers those run out, and with many the turns do.
    for workers in [2, 500] {
        let (reader, started) = (Reader::watching(&busy, ""), Arc::new(Mutex::new(Vec::new())));
        let pacing = ReconcileOptions { time_limit: Duration::from_secs(600), ..ReconcileOptions::default() };
        let mut controllers = ControllerGroup::new(Manager::new(&reader.cache, pacing));
        controllers.add(Stuck(started.clone()), workers.try_into().unwrap());
        reader.runtime.spawn(controllers.manager.run(std::future::pending()));
        eventually(|| (started.lock().len() >= 2).then_some(()).ok_or("the backlog".to_owned()));

        other.provide("Chore/other", json!({}));
        let ahead = eventually(|| {
            started.lock().iter().position(|name| name == "other").ok_or("the other namespace".to_owned())
        });
        assert!(ahead < BACKLOG && ahead <= workers.into(), "{ahead} went first, with {workers} workers");
        other.delete("Chore/other");
    }
    busy.finish();
    other.finish();
}

#[test]
fn a_namespace_with_a_cluster_is_deleted_with_nothing_created_and_no_error() {
    // The manager's account must outlive the namespace that it watches.
    let (mut home, doomed) = (Test::prepare(CONTROLLERS, &[]), Test::prepare("", &[]));
    std::fs::write(&home.manager.kubeconfig, home.kubeconfig("everywhere")).unwrap();
    home.manager.flags.push(format!("--namespace={}", doomed.namespace));
    home.manager.start();
    doomed.apply(topology::class(&doomed));
    doomed.apply(topology::cluster(&["a"]));
    topology::bring_up(&doomed, 1);
    home.settle();

    let (namespace, before) = (format!("Namespace/{}", doomed.namespace), home.writes().len());
    doomed.delete(&namespace);
    // Kubernetes waits 5 s before it deletes what a namespace holds, and refuses new objects meanwhile.
    let probe = json!({"metadata": {"generateName": "probe-"}});
    let path = format!("/api/v1/namespaces/{}/configmaps?dryRun=All", doomed.namespace);
    eventually(|| {
        management().request("POST", &path, "application/json", &probe).err().ok_or("a refusal".into())
    });
    let mut grown = topology::cluster(&["a", "b"]);
    grown["spec"]["topology"]["workers"]["machineDeployments"][0]["replicas"] = 3.into();
    doomed.patch(CLUSTER, json!({"spec": grown["spec"]}));
    doomed.wait_gone(&namespace);

    let writes = home.writes().split_off(before);
    assert!(!writes.iter().any(|write| write.ends_with(" 201")), "{writes:#?}");
    home.finish();
    doomed.finish();
}
