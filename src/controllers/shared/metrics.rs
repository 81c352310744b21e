//! Exports the state of Clusters, Machines and the objects that manage them as metrics. The metrics whose names start
//! with `capi_` follow Cluster API's configuration for kube-state-metrics.

use std::collections::BTreeMap;
use std::sync::Arc;

use capstan_api::conditions::{ConditionStatus, Conditions};
use capstan_api::names::condition;
use capstan_api::{
    Cluster, Key, Machine, MachineDeployment, MachineHealthCheck, MachinePhase, MachinePool, MachineSpec,
    MetaExt, ObjectMeta, ObjectRef, Time, Timestamp, VersionCount,
};
use capstan_runtime::telemetry::{Label, Scrape};

const CLUSTER_PHASES: &[&str] = &["Pending", "Provisioning", "Provisioned", "Deleting", "Failed", "Unknown"];
const DEPLOYMENT_PHASES: &[&str] = &["ScalingUp", "ScalingDown", "Running", "Failed", "Unknown"];
const POOL_PHASES: &[&str] = &[
    "Pending",
    "Provisioning",
    "Provisioned",
    "Running",
    "ScalingUp",
    "ScalingDown",
    "Scaling",
    "Deleting",
    "Failed",
    "Unknown",
];

/// Anyone may add a condition to an object. Only these types become label values, so the number of series is bounded.
const CONDITIONS: &[&str] = &[
    condition::AVAILABLE,
    condition::BLOCKED,
    condition::BOOTSTRAP_CONFIG_READY,
    condition::CONTROL_PLANE_INITIALIZED,
    condition::CONVERGED,
    condition::DELETING,
    condition::FIELD_CONFLICT,
    condition::INFRASTRUCTURE_READY,
    condition::MACHINES_READY,
    condition::MACHINES_UP_TO_DATE,
    condition::PAUSED,
    condition::REMEDIATING,
    condition::REMEDIATION_ALLOWED,
    condition::REMEDIATION_HELD,
    condition::ROLLING_OUT,
    condition::SCALING_DOWN,
    condition::SCALING_UP,
    condition::TAKE_OVER_HELD,
    "ControlPlaneAvailable",
    condition::CONTROL_PLANE_MACHINES_READY,
    "ControlPlaneMachinesUpToDate",
    condition::REMOTE_CONNECTION_PROBE,
    "TopologyReconciled",
    condition::WORKER_MACHINES_READY,
    "WorkerMachinesUpToDate",
    "WorkersAvailable",
];

pub(crate) fn cluster(cluster: &Cluster, scrape: &mut Scrape) {
    let (spec, status) = (&cluster.spec, &cluster.status);
    let mut series = ObjectSeries::new("capi_cluster", &cluster.metadata, scrape);
    let (control_plane, infrastructure) = (spec.control_plane_ref.as_ref(), spec.infrastructure_ref.as_ref());
    let references = [
        reference(["control_plane_reference_kind", "control_plane_reference_name"], control_plane),
        reference(["infrastructure_reference_kind", "infrastructure_reference_name"], infrastructure),
    ];
    series.info_and_created(references.as_flattened());
    series.gauge("spec_paused", "1 if spec.paused is set", &[], spec.paused == Some(true));
    series.phase(CLUSTER_PHASES, status.phase.as_ref().map(|phase| phase.as_str()));
    series.conditions(&status.conditions);

    let samples = scrape.gauge("capstan_cluster_replicas", "A cluster's replicas, by role and state");
    let key = cluster.metadata.key();
    let [namespace, name] = cluster_labels(&key);
    for (role, counts) in [("control_plane", &status.control_plane), ("worker", &status.workers)] {
        for (state, count) in [
            ("desired", counts.desired_replicas),
            ("current", counts.replicas),
            ("ready", counts.ready_replicas),
            ("available", counts.available_replicas),
            ("up_to_date", counts.up_to_date_replicas),
        ] {
            if let Some(count) = count {
                samples.add(&[namespace, name, ("role", role), ("state", state)], count);
            }
        }
    }
    class_and_versions(cluster, scrape);
}

fn class_and_versions(cluster: &Cluster, scrape: &mut Scrape) {
    let key = cluster.metadata.key();
    let [namespace, name] = cluster_labels(&key);
    let class = cluster.class_key().unwrap_or_else(|| Key::new("", ""));
    let desired = cluster.spec.topology.as_ref().map_or("", |topology| &topology.version);
    scrape.gauge("capstan_cluster_info", "Always 1").add(
        &[
            namespace,
            name,
            ("class_namespace", &class.namespace),
            ("class", &class.name),
            ("topology_version", desired),
        ],
        1,
    );
    let samples =
        scrape.gauge("capstan_cluster_running_versions", "A cluster's replicas, by role and running version");
    for (role, counts) in
        [("control_plane", &cluster.status.control_plane), ("worker", &cluster.status.workers)]
    {
        for VersionCount { version, replicas } in &counts.versions {
            // A hosted control plane may report its version without a count.
            samples.add(&[namespace, name, ("role", role), ("version", version)], replicas.unwrap_or(1));
        }
    }
}

pub(crate) fn deployment(deployment: &MachineDeployment, scrape: &mut Scrape) {
    let MachineDeployment { metadata, spec, status } = deployment;
    let mut series =
        ObjectSeries::of_workers("capi_machinedeployment", metadata, &spec.set.template.spec, scrape);
    series.gauge("spec_paused", "1 if spec.paused is set", &[], spec.paused == Some(true));
    series.phase(DEPLOYMENT_PHASES, status.phase.as_ref().map(|phase| phase.as_str()));
    series.conditions(&status.conditions);
    let counts = &status.counts;
    series.replicas(ReplicaCounts {
        desired: spec.set.desired_replicas().try_into().ok(),
        current: counts.replicas,
        ready: counts.ready_replicas,
        available: counts.available_replicas,
        up_to_date: counts.up_to_date_replicas,
    });
}

pub(crate) fn pool(pool: &MachinePool, scrape: &mut Scrape) {
    let MachinePool { metadata, spec, status } = pool;
    let mut series = ObjectSeries::of_workers("capi_machinepool", metadata, &spec.template.spec, scrape);
    series.phase(POOL_PHASES, status.phase.as_ref().map(|phase| phase.as_str()));
    series.conditions(&status.conditions);
    series.replicas(ReplicaCounts {
        desired: Some(pool.desired_replicas()),
        current: status.replicas,
        ready: status.ready_replicas,
        available: status.available_replicas,
        up_to_date: status.up_to_date_replicas,
    });
}

pub(crate) fn health_check(check: &MachineHealthCheck, scrape: &mut Scrape) {
    let MachineHealthCheck { metadata, spec, status } = check;
    let mut series = ObjectSeries::new("capi_machinehealthcheck", metadata, scrape);
    series.labels.push(("cluster_name", &spec.cluster_name));
    series.info_and_created(&[]);
    series.conditions(&status.conditions);
    for (name, help, count) in [
        ("status_expected_machines", "Machines that are checked", status.expected_machines),
        ("status_current_healthy", "Machines that pass", status.current_healthy),
        ("status_remediations_allowed", "Room left under the threshold", status.remediations_allowed),
    ] {
        if let Some(count) = count {
            series.gauge(name, help, &[], count);
        }
    }
}

/// Exports only totals for each cluster, because series for each Machine would outnumber all the other series.
pub(crate) fn machines(machines: impl Iterator<Item = Arc<Machine>>, scrape: &mut Scrape) {
    #[derive(Default)]
    struct Totals {
        phases: BTreeMap<String, usize>,
        first_expiry: Option<Timestamp>,
    }
    let mut clusters: BTreeMap<Key, Totals> = BTreeMap::new();
    for machine in machines {
        let totals = clusters.entry(machine.metadata.key().sibling(&machine.spec.cluster_name)).or_default();
        let phase = machine.status.phase.as_ref().filter(|phase| !matches!(phase, MachinePhase::Other(_)));
        *totals.phases.entry(phase.map_or("Unknown", MachinePhase::as_str).to_owned()).or_default() += 1;
        let expiry = machine.status.certificates_expiry_date.as_ref().map(|Time(expiry)| *expiry);
        totals.first_expiry = totals.first_expiry.into_iter().chain(expiry).min();
    }
    let samples = scrape.gauge("capstan_cluster_machines", "A cluster's Machines, by phase");
    for (cluster, totals) in &clusters {
        let [namespace, name] = cluster_labels(cluster);
        for (phase, count) in &totals.phases {
            samples.add_count(&[namespace, name, ("phase", phase)], *count);
        }
    }
    for (cluster, totals) in &clusters {
        let [namespace, name] = cluster_labels(cluster);
        if let Some(expiry) = totals.first_expiry {
            scrape.certificate_expiries().add_time(&[namespace, name, ("certificate", "machines")], expiry);
        }
    }
}

fn namespace(metadata: &ObjectMeta) -> &str {
    metadata.namespace.as_deref().unwrap_or_default()
}

fn cluster_labels(cluster: &Key) -> [Label<'_>; 2] {
    [("cluster_namespace", &cluster.namespace), ("cluster_name", &cluster.name)]
}

/// Labels for the kind and name of a reference. With no reference they are empty, which Prometheus treats as absent.
fn reference<'a>([kind, name]: [&'static str; 2], to: Option<&'a ObjectRef>) -> [Label<'a>; 2] {
    [(kind, to.map_or("", |to| &to.kind)), (name, to.map_or("", |to| &to.name))]
}

struct ReplicaCounts {
    desired: Option<i32>,
    current: Option<i32>,
    ready: Option<i32>,
    available: Option<i32>,
    up_to_date: Option<i32>,
}

/// Writes one object's series. It has the metric name prefix and the labels that they all share.
struct ObjectSeries<'a> {
    prefix: &'static str,
    metadata: &'a ObjectMeta,
    labels: Vec<Label<'a>>,
    scrape: &'a mut Scrape,
}

impl<'a> ObjectSeries<'a> {
    fn new(prefix: &'static str, metadata: &'a ObjectMeta, scrape: &'a mut Scrape) -> Self {
        let labels = vec![("namespace", namespace(metadata)), ("name", metadata.name())];
        Self { prefix, metadata, labels, scrape }
    }

    /// For a MachineDeployment or a MachinePool. This also writes the `info` and `created` series.
    fn of_workers(
        prefix: &'static str,
        metadata: &'a ObjectMeta,
        template: &'a MachineSpec,
        scrape: &'a mut Scrape,
    ) -> Self {
        let mut series = Self::new(prefix, metadata, scrape);
        series.labels.push(("cluster_name", &template.cluster_name));
        let bootstrap = ["bootstrap_configuration_reference_kind", "bootstrap_configuration_reference_name"];
        let infrastructure = ["infrastructure_reference_kind", "infrastructure_reference_name"];
        let references = [
            reference(bootstrap, template.bootstrap.config_ref.as_ref()),
            reference(infrastructure, Some(&template.infrastructure_ref)),
        ];
        series.info_and_created(references.as_flattened());
        series
    }

    fn replicas(&mut self, counts: ReplicaCounts) {
        let ReplicaCounts { desired, current, ready, available, up_to_date } = counts;
        for (name, help, count) in [
            ("spec_replicas", "Hosts asked for", desired),
            ("status_replicas", "Hosts that exist", current),
            ("status_replicas_ready", "Hosts that are Ready", ready),
            ("status_replicas_available", "Hosts that are Available", available),
            ("status_replicas_uptodate", "Hosts that are up to date", up_to_date),
        ] {
            self.gauge(name, help, &[], count.unwrap_or_default());
        }
    }

    fn gauge(&mut self, name: &str, help: &str, labels: &[Label<'_>], value: impl Into<f64>) {
        let name = format!("{}_{name}", self.prefix);
        self.scrape.gauge(&name, help).add(&[&self.labels[..], labels].concat(), value);
    }

    fn info_and_created(&mut self, references: &[Label<'_>]) {
        self.gauge("info", "Always 1", references, 1);
        if let Some(created) = &self.metadata.creation_timestamp {
            self.gauge("created", "When the object was created", &[], created.0.as_second() as f64);
        }
    }

    fn phase(&mut self, phases: &[&str], current: Option<&str>) {
        let Some(current) = current else { return };
        let current = if phases.contains(&current) { current } else { "Unknown" };
        for phase in phases {
            self.gauge("status_phase", "1 for the current phase", &[("phase", phase)], *phase == current);
        }
    }

    fn conditions(&mut self, conditions: &Conditions) {
        for found in CONDITIONS.iter().filter_map(|r#type| conditions.get(r#type)) {
            for status in [ConditionStatus::True, ConditionStatus::False, ConditionStatus::Unknown] {
                let (labels, is_current) =
                    ([("type", found.r#type.as_str()), ("status", status.as_str())], found.status == status);
                self.gauge("status_condition", "1 for the condition's current status", &labels, is_current);
                if is_current {
                    let since = found.last_transition_time.0.as_second() as f64;
                    self.gauge(
                        "status_condition_last_transition_time",
                        "When the status began",
                        &labels,
                        since,
                    );
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_known_phases_and_conditions_become_labels() {
        let condition = |r#type| json!({"type": r#type, "status": "False", "reason": "Whim", "message": "", "lastTransitionTime": "2027-01-15T08:00:00Z"});
        let status = json!({"phase": "Whim", "conditions": [condition("Available"), condition("Whim")]});
        let object = json!({"metadata": {"namespace": "a", "name": "b"}, "spec": {}, "status": status});
        let mut scrape = Scrape::default();
        cluster(&serde_json::from_value(object).unwrap(), &mut scrape);
        let text = scrape.into_text();
        for series in [
            r#"phase{namespace="a",name="b",phase="Unknown"} 1"#,
            r#"condition{namespace="a",name="b",type="Available",status="True"} 0"#,
            r#"condition{namespace="a",name="b",type="Available",status="False"} 1"#,
            r#"time{namespace="a",name="b",type="Available",status="False"} 1800000000"#,
        ] {
            assert!(text.contains(series), "{text}");
        }
        assert!(!text.contains("Whim"), "{text}");
    }
}
