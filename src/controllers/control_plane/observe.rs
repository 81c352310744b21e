//! Reads what the planner needs, from the management cluster and then from the workload cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use capstan_api::names::label;
use capstan_api::pki::SecretPurpose;
use capstan_api::{Cluster, ControlPlane, Index, Key, Kind, Machine, MetaExt, ObjectMeta, Timestamp};
use capstan_extensions::Extensions;
use capstan_runtime::{ReconcileError, View, Wait};
use capstan_workload::etcd::{ProbeTargets, Report, Timeouts};
use capstan_workload::{Cause, Component, Connection, Outage, SYSTEM_NAMESPACE};
use futures::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::bootstrap::Datastore;
use super::certificates::{expiry, secrets};
use super::etcd::late_join;
use super::kind::ControlPlaneKind;
use super::observed::{
    ApiServer, FetchedObjects, GracePeriods, Observed, WorkloadState, cluster_name, machines,
};
use super::rollout::{method, upgrade, waiting};
use crate::etcd_snapshot;
use crate::kubeadm_config::token;
use crate::shared::remediation::{RemediationGuard, RemediationReadiness};
use crate::shared::replica::{ObservedMachine, TemplateLookup};
use crate::shared::restrictions::Restrictions;
use crate::shared::{ClusterApiView, etcd_restore};

pub(super) struct Observer {
    pub remediation_guard: RemediationGuard,
    pub extensions: Extensions,
    pub timeouts: Timeouts,
    pub grace: GracePeriods,
}

impl Observer {
    pub(super) async fn observe(
        &self,
        view: &View,
        control_plane: Arc<ControlPlane>,
        kind: ControlPlaneKind,
    ) -> Result<Observed, ReconcileError> {
        let mut observed = read_management_cluster(view, control_plane, kind, self.grace).await?;
        let Some(cluster) = observed.cluster.clone() else { return Ok(observed) };
        observed.restrictions = Restrictions::observe(view, Some(&cluster)).await;
        observed.restore = etcd_restore::current(view, &cluster.metadata.key()).await?;
        if observed.datastore == Datastore::Stacked && waiting::has_upgrade_ahead(&observed) {
            let version = &observed.control_plane.spec.version;
            observed.snapshot_delay =
                etcd_snapshot::delay_of_upgrade(view, &cluster, &observed.restrictions, version).await;
        }
        if let Some(running) = waiting::running_template(&observed) {
            let lookup = TemplateLookup::observe(view, &cluster.metadata.key().namespace, &running).await?;
            if lookup.template.found().is_some() {
                observed.infrastructure = lookup;
            }
        }
        if observed.is_initialized() && !observed.control_plane.metadata.is_deleting() {
            observed.methods = method::observe(view, &self.extensions, &observed, &cluster).await;
        }
        let connection = self.remediation_guard.workloads.connect(view, &cluster);
        if observed.is_initialized() {
            observed.remediation_readiness =
                self.remediation_guard.readiness_for_connection(connection.as_ref().ok(), observed.now);
        } else {
            observed.api_server = probe_api_server(&connection, observed.datastore).await;
        }
        observed.remediation_readiness =
            observed.remediation_readiness.require_health_checks(view, observed.machines().collect()).await?;
        observed.workload = match connection {
            Ok(connection) if observed.datastore.is_kubeadm() && !observed.owned_machines.is_empty() => {
                self.read_workload_cluster(view, &cluster, &connection, &observed).await
            }
            other => other.map(|_| WorkloadState::default()),
        };
        Ok(observed)
    }

    /// Only for a cluster that kubeadm built.
    async fn read_workload_cluster(
        &self,
        view: &View,
        cluster: &Cluster,
        connection: &Connection,
        observed: &Observed,
    ) -> Result<WorkloadState, Outage> {
        let mut workload =
            WorkloadState { pods: connection.component_pods().await?, ..WorkloadState::default() };
        if observed.datastore == Datastore::Stacked {
            workload.etcd = Some(self.etcd_report(view, cluster, observed, &workload));
            workload.last_etcd_change = view.last_result();
        }
        let members =
            workload.etcd.iter().flatten().flat_map(|report| &report.members).map(|it| it.name.as_str());
        for name in
            observed.machines().filter_map(machines::node_name).chain(members).collect::<BTreeSet<_>>()
        {
            workload.nodes.extend(connection.node(name).await?);
        }
        workload.tokens = read_tokens(connection, observed).await;
        let keys = upgrade::objects_to_fetch(observed);
        if !keys.is_empty() {
            workload.fetched = Some(fetch_objects(connection, keys).await);
        }
        workload.expiries = read_certificate_expiries(connection, observed, &workload).await;
        Ok(workload)
    }

    /// The latest report of the background task that probes the cluster's etcd.
    fn etcd_report(
        &self,
        view: &View,
        cluster: &Cluster,
        observed: &Observed,
        workload: &WorkloadState,
    ) -> Result<Arc<Report>, Outage> {
        let authority = observed.key_pair(SecretPurpose::EtcdCa).map_err(lasting_outage)?;
        let nodes: Vec<String> = (observed.machines())
            .filter(|machine| !machines::is_released(observed, machine))
            .filter_map(|machine| machines::node_name(machine).map(str::to_owned))
            .collect();
        let is_ready = |node: &&String| workload.pod(Component::Etcd, node).is_some_and(|pod| pod.is_ready());
        let ready = nodes.iter().filter(is_ready).cloned().collect();
        let is_urgent =
            (observed.machines()).any(|it| it.metadata.is_deleting() && !machines::has_served(observed, it));
        self.remediation_guard.workloads.etcd(
            view,
            cluster,
            ProbeTargets { authority, nodes, ready, is_urgent },
            self.timeouts,
        )
    }
}

/// The fields that describe the workload cluster are left as they would be with no Cluster, and there are no
/// restrictions.
pub(super) async fn read_management_cluster(
    view: &View,
    control_plane: Arc<ControlPlane>,
    kind: ControlPlaneKind,
    grace: GracePeriods,
) -> Result<Observed, ReconcileError> {
    let key = control_plane.metadata.key();
    let mut machines = view.find::<Machine>(Index::owner(control_plane.metadata.uid().to_owned())).await?;
    let (mut cluster, mut pools, mut secrets) = (None, Vec::new(), Vec::new());
    let (mut deployments, mut sets) = (Vec::new(), Vec::new());
    if let Some(name) = cluster_name(&control_plane.metadata) {
        cluster = view.cluster(&key.sibling(name)).await?;
        let is_deleting = control_plane.metadata.is_deleting();
        if is_deleting {
            deployments = view.find(Index::cluster(key.sibling(name))).await?;
            sets = view.find(Index::cluster(key.sibling(name))).await?;
        }
        let version = Some(&control_plane.spec.version);
        if is_deleting || machines.iter().any(|machine| machine.spec.version.as_ref() != version) {
            pools = view.find(Index::cluster(key.sibling(name))).await?;
        }
        let is_needed = |machine: &ObjectMeta| is_deleting || machine.label(label::CONTROL_PLANE).is_some();
        machines.extend(view.find_partial(Index::cluster(key.sibling(name))).await?.requiring(is_needed)?);
        for secret in secrets::names(name) {
            secrets.extend(view.contents(&key.sibling(secret)).await?);
        }
    }
    machines.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
    machines.dedup_by(|a, b| a.metadata.name == b.metadata.name);

    let (mut owned_machines, mut other_machines) = (Vec::new(), Vec::new());
    for machine in machines {
        if machines::belongs_to(&machine, &control_plane, &kind) {
            owned_machines.push(ObservedMachine::observe(view, machine, kind.managers).await?);
        } else {
            other_machines.push(machine);
        }
    }
    let template = &control_plane.spec.machine_template.spec.infrastructure_ref;
    let bootstrap = control_plane.spec.bootstrap.reference("");
    Ok(Observed {
        infrastructure: TemplateLookup::observe(view, &key.namespace, template).await?,
        bootstrap_kind: view.provider_kind(&bootstrap.api_group, &bootstrap.kind).await?,
        datastore: Datastore::of(&control_plane.spec.bootstrap),
        restrictions: Restrictions::default(),
        snapshot_delay: None,
        restore: None,
        control_plane,
        kind,
        cluster,
        owned_machines,
        other_machines,
        pools,
        deployments,
        sets,
        secrets,
        methods: BTreeMap::new(),
        api_server: ApiServer::Unknown,
        workload: Err(lasting_outage("There is no Cluster")),
        remediation_readiness: RemediationReadiness::Ready,
        grace,
        now: view.now(),
    })
}

/// See [`WorkloadState::tokens`].
async fn read_tokens(connection: &Connection, observed: &Observed) -> BTreeMap<String, Option<ObjectMeta>> {
    let mut tokens = BTreeMap::new();
    for (machine, key) in late_join::tokens_to_revoke(observed) {
        let read = match key {
            Some(key) => connection.live::<Secret>(&key).await,
            None => Ok(None),
        };
        if let Ok(secret) = read {
            tokens.insert(machine.to_owned(), secret.filter(token::is_generated).map(|it| it.metadata));
        }
    }
    tokens
}

/// Leaves out the objects that do not exist.
async fn fetch_objects(connection: &Connection, keys: Vec<(Kind, Key)>) -> Result<FetchedObjects, Wait> {
    let fetches = keys.into_iter().map(|(kind, key)| async move {
        Ok::<_, Wait>(connection.fetch(&kind, &key).await?.map(|found| ((kind.name, key.name), found)))
    });
    Ok(try_join_all(fetches).await?.into_iter().flatten().collect())
}

/// See [`WorkloadState::expiries`].
async fn read_certificate_expiries(
    connection: &Connection,
    observed: &Observed,
    workload: &WorkloadState,
) -> BTreeMap<String, Timestamp> {
    let Ok(authority) = observed.key_pair(SecretPurpose::ClusterCa) else { return BTreeMap::new() };
    let handshakes = expiry::machines_to_read(observed, workload).map(async |(machine, pod)| {
        let name = machine.metadata.name();
        match connection.certificate_expiry(pod, &authority.certificate).await {
            Ok(expiry) => Some((name.to_owned(), expiry)),
            Err(error) => {
                tracing::debug!(machine = name, error = format!("{error:#}"), "cannot read the certificate");
                None
            }
        }
    });
    join_all(handshakes.collect::<Vec<_>>()).await.into_iter().flatten().collect()
}

/// An outage that is dated so long ago that no grace period covers it.
fn lasting_outage(message: impl ToString) -> Outage {
    Outage { cause: Cause::Unreachable, message: message.to_string(), since: Timestamp::UNIX_EPOCH }
}

async fn probe_api_server(connection: &Result<Connection, Outage>, datastore: Datastore) -> ApiServer {
    match connection {
        Err(outage) if outage.cause == Cause::Connecting => ApiServer::Unknown,
        Err(outage) if outage.cause == Cause::Refusing => ApiServer::Refusing,
        Err(_) => ApiServer::Unreachable,
        Ok(_) if !datastore.is_kubeadm() => ApiServer::Serving,
        Ok(connection) => {
            match connection.live::<ConfigMap>(&Key::new(SYSTEM_NAMESPACE, upgrade::KUBEADM_CONFIG)).await {
                Ok(Some(_)) => ApiServer::Serving,
                _ => ApiServer::Starting,
            }
        }
    }
}
