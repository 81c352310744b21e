//! Reads what the planner needs, from the management cluster and then from the workload cluster.

use std::collections::BTreeSet;
use std::sync::Arc;

use capstan_api::names::label;
use capstan_api::pki::Purpose;
use capstan_api::{Cluster, ControlPlane, Index, Key, Machine, MetaExt, ObjectMeta, Timestamp};
use capstan_runtime::{ReconcileError, View, Wait};
use capstan_workload::etcd::{Inquiry, Report, Timeouts};
use capstan_workload::{Cause, Component, Connection, Outage, SYSTEM_NAMESPACE};
use futures::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::bootstrap::Datastore;
use super::certificates::{expiry, secrets};
use super::etcd::late_join;
use super::kind::Face;
use super::observed::{ApiServer, Grace, Inside, Observed, cluster_name, machines};
use super::rollout::upgrade;
use crate::kubeadm_config::token;
use crate::shared::ClusterApiView;
use crate::shared::remediation::{RemediationGuard, RemediationReadiness};
use crate::shared::replica::{Member, Source};

pub(super) struct Observer {
    pub remediation_guard: RemediationGuard,
    pub timeouts: Timeouts,
    pub grace: Grace,
}

impl Observer {
    pub(super) async fn observe(
        &self,
        view: &View,
        control_plane: Arc<ControlPlane>,
        face: Face,
    ) -> Result<Observed, ReconcileError> {
        let mut observed = self.management(view, control_plane, face).await?;
        let Some(cluster) = observed.cluster.clone() else { return Ok(observed) };
        let connection = self.remediation_guard.workloads.connect(view, &cluster);
        if observed.is_initialized() {
            observed.remediation_readiness =
                self.remediation_guard.over(connection.as_ref().ok(), observed.now);
        } else {
            observed.api_server = api_server(&connection, observed.datastore).await;
        }
        observed.remediation_readiness =
            observed.remediation_readiness.for_marks(view, observed.machines().collect()).await?;
        observed.inside = match connection {
            Ok(connection) if observed.datastore.is_kubeadm() && !observed.members.is_empty() => {
                self.inside(view, &cluster, &connection, &observed).await
            }
            other => other.map(|_| Inside::default()),
        };
        Ok(observed)
    }

    async fn management(
        &self,
        view: &View,
        control_plane: Arc<ControlPlane>,
        face: Face,
    ) -> Result<Observed, ReconcileError> {
        let key = control_plane.metadata.key();
        let mut machines =
            view.find::<Machine>(Index::owner(control_plane.metadata.uid().to_owned())).await?;
        let (mut cluster, mut pools, mut secrets) = (None, Vec::new(), Vec::new());
        let (mut deployments, mut sets) = (Vec::new(), Vec::new());
        if let Some(name) = cluster_name(&control_plane.metadata) {
            cluster = view.cluster(&key.sibling(name)).await?;
            let is_leaving = control_plane.metadata.is_deleting();
            if is_leaving {
                deployments = view.find(Index::cluster(key.sibling(name))).await?;
                sets = view.find(Index::cluster(key.sibling(name))).await?;
            }
            let version = Some(&control_plane.spec.version);
            if is_leaving || machines.iter().any(|machine| machine.spec.version.as_ref() != version) {
                pools = view.find(Index::cluster(key.sibling(name))).await?;
            }
            let matters = |machine: &ObjectMeta| is_leaving || machine.label(label::CONTROL_PLANE).is_some();
            machines.extend(view.find_partial(Index::cluster(key.sibling(name))).await?.requiring(matters)?);
            for secret in secrets::names(name) {
                secrets.extend(view.contents(&key.sibling(secret)).await?);
            }
        }
        machines.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        machines.dedup_by(|a, b| a.metadata.name == b.metadata.name);

        let (mut members, mut other_machines) = (Vec::new(), Vec::new());
        for machine in machines {
            match machines::belongs(&machine, &control_plane, &face) {
                true => members.push(Member::observe(view, machine, face.managers).await?),
                false => other_machines.push(machine),
            }
        }
        let template = &control_plane.spec.machine_template.spec.infrastructure_ref;
        let bootstrap = control_plane.spec.bootstrap.reference("");
        Ok(Observed {
            infrastructure: Source::observe(view, &key.namespace, template).await?,
            bootstrap_kind: view.provider_kind(&bootstrap.api_group, &bootstrap.kind).await?,
            datastore: Datastore::of(&control_plane.spec.bootstrap),
            control_plane,
            face,
            cluster,
            members,
            other_machines,
            pools,
            deployments,
            sets,
            secrets,
            api_server: ApiServer::Unknown,
            inside: Err(lasting_outage("There is no Cluster")),
            remediation_readiness: RemediationReadiness::Given,
            grace: self.grace,
            now: view.now(),
        })
    }

    async fn inside(
        &self,
        view: &View,
        cluster: &Cluster,
        connection: &Connection,
        observed: &Observed,
    ) -> Result<Inside, Outage> {
        let mut inside = Inside { pods: connection.component_pods().await?, ..Inside::default() };
        if observed.datastore == Datastore::Stacked {
            inside.etcd = Some(self.etcd(view, cluster, observed, &inside));
        }
        let members =
            inside.etcd.iter().flatten().flat_map(|report| &report.members).map(|it| it.name.as_str());
        for name in
            observed.machines().filter_map(machines::node_name).chain(members).collect::<BTreeSet<_>>()
        {
            inside.nodes.extend(connection.node(name).await?);
        }
        for (machine, key) in late_join::unrevoked(observed) {
            let read = match key {
                Some(key) => connection.live::<Secret>(&key).await,
                None => Ok(None),
            };
            if let Ok(secret) = read {
                inside
                    .tokens
                    .insert(machine.to_owned(), secret.filter(token::is_generated).map(|it| it.metadata));
            }
        }
        let reads = upgrade::wanted_reads(observed);
        if !reads.is_empty() {
            let fetches = reads.into_iter().map(|(kind, key)| async move {
                Ok::<_, Wait>(
                    connection.fetch(&kind, &key).await?.map(|found| ((kind.name, key.name), found)),
                )
            });
            inside.stored = Some(try_join_all(fetches).await.map(|all| all.into_iter().flatten().collect()));
        }
        if let Ok(authority) = observed.key_pair(Purpose::ClusterCa) {
            let handshakes = expiry::unread(observed, &inside).map(async |(machine, pod)| {
                let expiry = connection.certificate_expiry(pod, &authority.certificate).await;
                let name = machine.metadata.name();
                let complain = |error: &anyhow::Error| {
                    tracing::debug!(
                        machine = name,
                        error = format!("{error:#}"),
                        "cannot read the certificate"
                    );
                };
                Some((name.to_owned(), expiry.inspect_err(complain).ok()?))
            });
            inside.expiries = join_all(handshakes.collect::<Vec<_>>()).await.into_iter().flatten().collect();
        }
        Ok(inside)
    }

    fn etcd(
        &self,
        view: &View,
        cluster: &Cluster,
        observed: &Observed,
        inside: &Inside,
    ) -> Result<Arc<Report>, Outage> {
        let authority = observed.key_pair(Purpose::EtcdCa).map_err(lasting_outage)?;
        let nodes: Vec<String> = (observed.machines())
            .filter(|machine| !machines::is_let_go(observed, machine))
            .filter_map(|machine| machines::node_name(machine).map(str::to_owned))
            .collect();
        let is_ready = |node: &&String| inside.pod(Component::Etcd, node).is_some_and(|pod| pod.is_ready());
        let ready = nodes.iter().filter(is_ready).cloned().collect();
        let is_urgent =
            (observed.machines()).any(|it| it.metadata.is_deleting() && !machines::has_served(observed, it));
        self.remediation_guard.workloads.etcd(
            view,
            cluster,
            Inquiry { authority, nodes, ready, is_urgent },
            self.timeouts,
        )
    }
}

/// One that no grace period covers.
fn lasting_outage(message: impl ToString) -> Outage {
    Outage { cause: Cause::Unreachable, message: message.to_string(), since: Timestamp::UNIX_EPOCH }
}

async fn api_server(connection: &Result<Connection, Outage>, datastore: Datastore) -> ApiServer {
    match connection {
        Err(outage) if outage.cause == Cause::Connecting => ApiServer::Unknown,
        Err(outage) if outage.cause == Cause::Refusing => ApiServer::Refusing,
        Err(_) => ApiServer::Silent,
        Ok(_) if !datastore.is_kubeadm() => ApiServer::Serving,
        Ok(connection) => {
            match connection.live::<ConfigMap>(&Key::new(SYSTEM_NAMESPACE, upgrade::KUBEADM_CONFIG)).await {
                Ok(Some(_)) => ApiServer::Serving,
                _ => ApiServer::Starting,
            }
        }
    }
}
