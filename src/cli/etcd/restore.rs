//! `capstan etcd restore`: says what a restore would destroy, creates the EtcdRestore, and follows it. The manager does the work.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use capstan_api::conditions::name_some;
use capstan_api::fleet::{EtcdRestore, EtcdRestoreSpec, RestoreStage};
use capstan_api::names::{condition, label};
use capstan_api::{
    Cluster, Key, Machine, MachineSet, MetaExt, ObjectMeta, Resource, SignedDuration, Time, Timestamp,
};
use capstan_runtime::{ApiClient, Filter, Write};
use capstan_snapshots::{Details, SnapshotName};

use super::bucket::{BucketArgs, OpenBucket};
use crate::cli::confirm::Confirmation;
use crate::cli::target;
use crate::cli::text::{age, sanitize};

/// Long enough to verify a large snapshot, or to unpause the Cluster.
const START_WITHIN: SignedDuration = SignedDuration::from_hours(1);
/// How long a host may take from the creation of its Machine to its Node.
const TIME_TO_JOIN: SignedDuration = SignedDuration::from_mins(30);
const POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    bucket: BucketArgs,
    /// The snapshot, as `capstan etcd snapshots` lists it.
    #[arg(long, value_name = "NAME")]
    snapshot: SnapshotName,
    /// The store's URL for the new host, if that cannot reach it at the policy's endpoint.
    #[arg(long, value_name = "URL")]
    host_endpoint: Option<String>,
    /// Return once the request is created, and do not follow it.
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

impl Args {
    pub(super) async fn run(self) -> Result<()> {
        let OpenBucket { bucket, policy, client, cluster: key, .. } = self.bucket.open().await?;
        let Some(cluster) = target::read::<Cluster>(&client, &key).await? else {
            return Err(target::no_such_cluster(&client, &key).await);
        };
        let requests: Vec<EtcdRestore> = target::list(&client, &Filter::namespace(&key.namespace)).await?;
        if let Some(other) = requests.iter().find(|it| it.spec.cluster_name == key.name && !it.is_finished())
        {
            bail!("EtcdRestore {} has not finished: wait for it, or delete it", other.metadata.name());
        }
        let details = bucket.manifest(self.snapshot).await?.details;
        let machines = target::list_machines(&client, &key).await?;
        let (control_plane, workers): (Vec<&Machine>, Vec<&Machine>) =
            machines.iter().partition(|it| it.metadata.label(label::CONTROL_PLANE).is_some());
        let endpoint = self.host_endpoint.as_ref().unwrap_or(&policy.spec.store.endpoint);
        for line in consequences(&cluster, &details, &control_plane, &workers, endpoint) {
            println!("{}", sanitize(&line));
        }
        self.confirmation.ask(&key.name).await?;

        let now = Timestamp::from_second(Timestamp::now().as_second())?;
        let name = format!("{}-{}", key.name, now.strftime("%Y%m%d-%H%M%S"));
        let metadata = ObjectMeta {
            name: Some(name.clone()),
            namespace: Some(key.namespace.clone()),
            ..ObjectMeta::default()
        };
        let spec = EtcdRestoreSpec {
            cluster_name: key.name.clone(),
            policy_name: policy.metadata.name().to_owned(),
            snapshot: details.name,
            machines: control_plane.iter().map(|it| it.metadata.name().to_owned()).collect(),
            start_before: Time(now + START_WITHIN),
            host_endpoint: self.host_endpoint,
        };
        target::send(&client, &Write::create(&EtcdRestore { metadata, spec, status: Default::default() }))
            .await?;
        println!("Created EtcdRestore {name}. The manager carries it out, even if this command ends.");
        if self.no_wait { Ok(()) } else { follow(&client, &key.sibling(name)).await }
    }
}

fn consequences(
    cluster: &Cluster,
    snapshot: &Details,
    control_plane: &[&Machine],
    workers: &[&Machine],
    endpoint: &str,
) -> Vec<String> {
    let list = |machines: &[&Machine]| {
        name_some("Machine", &Vec::from_iter(machines.iter().map(|it| it.metadata.name())))
    };
    let (taken_at, key) = (snapshot.taken_at.0, cluster.metadata.key());
    let mut lines = vec![
        format!(
            "This restores Cluster {key} to snapshot {}, of Kubernetes {}.",
            snapshot.name, snapshot.kubernetes_version
        ),
        format!("- Every write since {taken_at}, {} ago, is lost.", age(taken_at, Timestamp::now())),
    ];
    if !control_plane.is_empty() {
        lines.push(format!(
            "- The control plane's hosts are destroyed with their disks: {}.",
            list(control_plane)
        ));
    }
    // The condition stays True for a grace period after the last answer.
    if cluster.status.conditions.is_true(condition::REMOTE_CONNECTION_PROBE) {
        lines.push("- The cluster has answered recently. If it still serves, it will be down until the new host has booted.".to_owned());
    }
    let is_younger = |it: &&Machine| {
        it.metadata.owner_of_kind(&MachineSet::KIND).is_some()
            && it
                .metadata
                .creation_timestamp
                .as_ref()
                .is_some_and(|created| taken_at.duration_since(created.0) < TIME_TO_JOIN)
    };
    let younger = Vec::from_iter(workers.iter().copied().filter(is_younger));
    let suspects =
        if younger.is_empty() { String::new() } else { format!(" That may be so for {}.", list(&younger)) };
    lines.push(format!("- Workers keep running, but a MachineDeployment's are replaced if they joined after the snapshot.{suspects}"));
    lines.push(format!("- The new host must be able to reach {endpoint}."));
    let runtime = |it: &&Machine| Some(it.status.node_info.as_ref()?.container_runtime_version.clone());
    if let Some(other) =
        control_plane.iter().filter_map(runtime).find(|it| !it.is_empty() && !it.starts_with("containerd"))
    {
        lines.push(format!(
            "- The new host needs an etcdutl of its own, because its container runtime is {other}."
        ));
    }
    if cluster.spec.paused == Some(true) {
        lines
            .push("- The Cluster is paused. The restore begins if you unpause it within an hour.".to_owned());
    }
    lines
}

/// Prints each change of the request's progress, and fails if it does.
async fn follow(client: &ApiClient, key: &Key) -> Result<()> {
    let (start, mut printed) = (Instant::now(), String::new());
    loop {
        let line = match target::read::<EtcdRestore>(client, key).await {
            Err(error) => format!("{error:#}"),
            Ok(found) => {
                let request = found.with_context(|| format!("EtcdRestore {key} has been deleted"))?;
                let state = request.status.conditions.state(condition::COMPLETED);
                match request.status.stage {
                    RestoreStage::Completed => break,
                    RestoreStage::Failed => {
                        bail!("the restore has failed ({}): {}", state.reason, state.message)
                    }
                    _ if request
                        .status
                        .conditions
                        .get(condition::COMPLETED)
                        .is_none_or(|it| it.message.is_empty()) =>
                    {
                        printed.clone()
                    }
                    stage => format!("{stage:?}: {}", state.message),
                }
            }
        };
        if line != printed {
            println!("{:>5}s  {}", start.elapsed().as_secs(), sanitize(&line));
            printed = line;
        }
        tokio::time::sleep(POLL).await;
    }
    println!("{:>5}s  The cluster is restored.", start.elapsed().as_secs());
    Ok(())
}
