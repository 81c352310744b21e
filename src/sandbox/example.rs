//! Creates the example cluster `demo`, and waits until it is ready.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use capstan_api::Key;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::client::{Client, condition, items, text};
use crate::host::{BootStatus, Host};
use crate::progress::Progress;
use crate::{MANAGER, PROVIDER, Sandbox};

const MANIFEST: &str = include_str!("embedded/demo.yaml");
const TIME_LIMIT: Duration = Duration::from_mins(5);

const CORE: &str = "/apis/cluster.x-k8s.io/v1beta2/namespaces/default";
const OF_DEMO: &str = "labelSelector=cluster.x-k8s.io/cluster-name%3Ddemo";

/// Creates the example unless its Cluster exists, so that the user's changes to it are kept.
pub(super) async fn create(client: &Client) -> Result<()> {
    let existing = client.get(&format!("{CORE}/clusters?fieldSelector=metadata.name%3Ddemo")).await?;
    if items(&existing["items"]).next().is_some() {
        return Ok(());
    }
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(MANIFEST)?;
    objects.sort_by_key(|object| object["kind"] == "Cluster");
    for object in objects {
        let (kind, name) = (text(&object["kind"]), text(&object["metadata"]["name"]));
        let path = format!(
            "/apis/{}/namespaces/default/{}s/{name}",
            text(&object["apiVersion"]),
            kind.to_lowercase()
        );
        client.apply(&path, &object).await.with_context(|| format!("cannot create {kind} {name}"))?;
    }
    Ok(())
}

/// Waits until the Cluster and all its Machines are ready. It gives up at once if the controllers stop.
pub(super) async fn wait(sandbox: &Sandbox, client: &Client, progress: &Progress) -> Result<()> {
    let needed = [sandbox.process(MANAGER), sandbox.process(PROVIDER)];
    let cluster_dir = sandbox.cluster_dir(&Key::new("default", "demo"));
    let deadline = Instant::now() + TIME_LIMIT;
    loop {
        if let Some(stopped) = needed.iter().find(|process| !process.is_running()) {
            return Err(stopped.failure());
        }
        let cluster = client.get(&format!("{CORE}/clusters/demo")).await?;
        let machines = client.get(&format!("{CORE}/machines?{OF_DEMO}")).await?;
        // After this computer restarts, the objects' statuses are stale, so check the hosts' processes too.
        let is_up = |host: &Host| host.agent().is_running() && host.boot_status() == BootStatus::Running;
        let restarting = (!cluster_dir.hosts().iter().all(is_up)).then(|| "Starting the machines".to_owned());
        let Some(obstacle) = obstacle(&cluster, &machines["items"]).or(restarting) else { return Ok(()) };
        if Instant::now() > deadline {
            bail!("the example is not ready after {} minutes: {obstacle}", TIME_LIMIT.as_secs() / 60);
        }
        progress.detail(obstacle);
        sleep(Duration::from_millis(500)).await;
    }
}

/// The first thing that the cluster is waiting for.
fn obstacle(cluster: &Value, machines: &Value) -> Option<String> {
    let unmet = |object: &Value, r#type: &str| {
        let found = condition(object, r#type);
        // Messages are nested lists. A line that ends in a colon only introduces the next.
        let mut lines = text(&found["message"]).lines().map(|line| line.trim_start_matches([' ', '*']));
        let message = lines.find(|line| !line.ends_with(':')).unwrap_or("Starting");
        let name = text(&object["metadata"]["name"]);
        (found["status"] != "True").then(|| format!("{} {name}: {message}", text(&object["kind"])))
    };
    let of_machine =
        |machine| ["InfrastructureReady", "Ready"].iter().find_map(|r#type| unmet(machine, r#type));
    // A MachinePool does not affect the Cluster's conditions, only its replica counts.
    let count = |field: &str| {
        ["controlPlane", "workers"]
            .iter()
            .filter_map(|part| cluster["status"][part][field].as_i64())
            .sum::<i64>()
    };
    let (available, desired) = (count("availableReplicas"), count("desiredReplicas"));
    unmet(cluster, "InfrastructureReady")
        .or_else(|| items(machines).find_map(of_machine))
        .or_else(|| unmet(cluster, "Available"))
        .or_else(|| (available < desired).then(|| format!("{available} of {desired} Machines are available")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::binaries::KUBERNETES_VERSION;

    #[test]
    fn the_example_asks_for_the_installed_version() {
        let versions: Vec<_> =
            MANIFEST.lines().filter_map(|line| line.trim().strip_prefix("version: v")).collect();
        assert_eq!(versions, [KUBERNETES_VERSION; 2]);
    }
}
