//! Which features a seed's fleet uses, and the manifests that follow from that.

use capstan_api::names::label;
use capstan_api::{SignedDuration, Timestamp};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::provider::GROUP;

/// Each is named after the bootstrap provider of its workers.
pub const CLUSTERS: [&str; 2] = ["scripted", "kubeadm"];
const BOOTSTRAP_API: &str = "bootstrap.cluster.x-k8s.io/v1beta2";
const CONTROL_PLANE_API: &str = "controlplane.cluster.x-k8s.io/v1beta2";
const FLEET_API: &str = "capstan.cluster.x-k8s.io/v1alpha1";

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// They elect a leader, and either may be frozen.
    pub has_two_managers: bool,
    /// Otherwise the control planes are hosted.
    pub has_control_plane_machines: bool,
    /// In the first cluster.
    pub has_pool: bool,
    pub has_extension: bool,
    /// A rollout changes a file, which the extension can do in place. Otherwise it changes the hosts' size.
    pub updates_in_place: bool,
    /// A FleetPolicy's window is closed when the first rollout is asked for.
    pub has_window: bool,
    /// A RolloutPlan has a wave for each cluster, and a rollout comes from an edit of the class.
    pub has_waves: bool,
    pub deletes_in_foreground: bool,
    /// Each cluster's maxSurge and maxUnavailable.
    pub bounds: [(usize, usize); 2],
}

impl Setup {
    pub fn of(seed: u64) -> Self {
        let mut dice = StdRng::seed_from_u64(seed.rotate_left(32));
        let [has_two_managers, has_control_plane_machines, has_pool, has_extension] = dice.random();
        let [is_in_place, has_window, has_waves, deletes_in_foreground] = dice.random();
        Self {
            has_two_managers,
            has_control_plane_machines,
            has_pool,
            has_extension,
            updates_in_place: has_extension && is_in_place,
            has_window,
            has_waves,
            deletes_in_foreground,
            bounds: CLUSTERS.map(|_| *[(1, 0), (0, 1), (1, 1), (2, 0)].choose(&mut dice).unwrap()),
        }
    }

    /// Each feature's name, and whether this seed uses it.
    pub fn features(&self) -> [(&'static str, bool); 8] {
        [
            ("two managers", self.has_two_managers),
            ("control plane Machines", self.has_control_plane_machines),
            ("pool", self.has_pool),
            ("extension", self.has_extension),
            ("in-place update", self.updates_in_place),
            ("window", self.has_window),
            ("waves", self.has_waves),
            ("foreground deletion", self.deletes_in_foreground),
        ]
    }

    pub fn control_plane_replicas(&self, cluster: usize) -> usize {
        if self.has_control_plane_machines { [1, 3][cluster] } else { 0 }
    }

    /// With timers that a storm can outlast.
    pub fn flags(&self, namespace: &str) -> Vec<String> {
        let mut flags = Vec::from(
            [
                "--reconcile-max-backoff=2s",
                "--remote-probe-interval=1s",
                "--remote-connection-grace-period=1s",
                "--remote-conditions-grace-period=3s",
                "--remediation-settle-time=500ms",
                "--remediation-min-backoff=1s",
                "--machine-first-status-delay=500ms",
            ]
            .map(str::to_owned),
        );
        if self.has_two_managers {
            let timing = ["", "-lease-duration=5s", "-renew-deadline=4s", "-retry-period=500ms"];
            flags.extend(timing.map(|flag| format!("--leader-elect{flag}")));
            let groups = ["core", "kubeadm-bootstrap", "kubeadm-control-plane"];
            flags.extend(groups.map(|group| format!("--{group}-lease=default/{namespace}-{group}")));
        }
        flags
    }

    /// The class and its templates. Hosts are at the sum of this `revision` and their Cluster's.
    pub fn class(&self, namespace: &str, revision: u32) -> Vec<Value> {
        let mut objects: Vec<Value> = serde_saphyr::from_multiple(include_str!("class.yaml")).unwrap();
        let spec = &mut objects.last_mut().unwrap()["spec"];
        if self.has_control_plane_machines {
            let workers = &spec["workers"]["machineDeployments"][0];
            spec["controlPlane"] = json!({
                "templateRef": {"apiVersion": CONTROL_PLANE_API, "kind": "KubeadmControlPlaneTemplate", "name": "base"},
                "machineInfrastructure": workers["infrastructure"],
                "healthCheck": workers["healthCheck"],
            });
            spec["infrastructure"]["templateRef"]["name"] = "for-machines".into();
        }
        let mut patches = vec![json!({"name": "revision", "definitions": self.revision_patches(revision)})];
        if self.has_extension {
            let external = json!({
                "generatePatchesExtension": format!("generate-patches.{namespace}"),
                "validateTopologyExtension": format!("validate-topology.{namespace}"),
                "discoverVariablesExtension": format!("discover-variables.{namespace}"),
            });
            patches.push(json!({"name": "motd", "external": external}));
        }
        spec["patches"] = patches.into();
        objects
    }

    fn revision_patches(&self, revision: u32) -> Vec<Value> {
        let sum = format!("{{{{ add .revision {revision} }}}}");
        let patch = |api_version: &str, kind: &str, resources: Value, field: &str, template: &str| {
            let path = format!("/spec/template/spec/{field}");
            json!({
                "selector": {"apiVersion": api_version, "kind": kind, "matchResources": resources},
                "jsonPatches": [{"op": "add", "path": path, "valueFrom": {"template": template}}],
            })
        };
        let (own, workers) =
            (format!("{GROUP}/v1"), |names: &[&str]| json!({"machineDeploymentClass": {"names": names}}));
        let files = format!("[{{path: /etc/revision, content: '{sum}'}}]");
        let control_plane = json!({"controlPlane": true});
        let (mut patches, for_control_plane) = if self.updates_in_place {
            let scripted = patch(&own, "BootstrapConfigTemplate", workers(&CLUSTERS[..1]), "files", &files);
            let kubeadm =
                patch(BOOTSTRAP_API, "KubeadmConfigTemplate", workers(&CLUSTERS[1..]), "files", &files);
            let field = "kubeadmConfigSpec/files";
            (
                vec![scripted, kubeadm],
                patch(CONTROL_PLANE_API, "KubeadmControlPlaneTemplate", control_plane, field, &files),
            )
        } else {
            let size = |resources| patch(&own, "InfraMachineTemplate", resources, "size", &sum);
            (vec![size(workers(&CLUSTERS))], size(control_plane))
        };
        patches.extend(self.has_control_plane_machines.then_some(for_control_plane));
        patches
    }

    /// With `pool` at 0, the topology has no pool.
    pub fn cluster(
        &self,
        namespace: &str,
        index: usize,
        revision: u32,
        workers: usize,
        pool: usize,
    ) -> Value {
        let (name, (surge, unavailable)) = (CLUSTERS[index], self.bounds[index]);
        let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}});
        let deployment =
            json!({"class": name, "name": "main", "replicas": workers, "rollout": {"strategy": strategy}});
        let mut topology = json!({
            "classRef": {"name": "standard"},
            "version": "v1.34.3",
            "variables": [{"name": "revision", "value": revision}],
            "workers": {"machineDeployments": [deployment]},
        });
        if self.has_control_plane_machines {
            topology["controlPlane"] = json!({"replicas": self.control_plane_replicas(index)});
        }
        if self.has_extension {
            topology["variables"].as_array_mut().unwrap().push(json!({"name": "motd", "value": "Hello"}));
        }
        if pool > 0 {
            let metadata = json!({"labels": {"pool": ""}});
            topology["workers"]["machinePools"] =
                json!([{"class": "pool", "name": "pool", "replicas": pool, "metadata": metadata}]);
        }
        json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster",
            "metadata": {"name": name, "labels": {"seed": namespace, "wave": name}},
            "spec": {"topology": topology},
        })
    }
}

/// A class cannot have a health check for a pool.
pub fn pool_health_check() -> Value {
    let checks =
        json!({"unhealthyNodeConditions": [{"type": "Ready", "status": "False", "timeoutSeconds": 1}]});
    json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineHealthCheck",
        "metadata": {"name": "pool", "labels": {label::CLUSTER_NAME: CLUSTERS[0]}},
        "spec": {"clusterName": CLUSTERS[0], "selector": {"matchLabels": {"pool": ""}}, "checks": checks},
    })
}

/// Its daily window of four hours has opened an hour ago, or opens in 12 hours.
pub fn policy(namespace: &str, is_open: bool) -> Value {
    let start = Timestamp::now() + SignedDuration::from_hours(if is_open { -1 } else { 12 });
    let days = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];
    let window = json!({"days": days, "start": start.strftime("%H:%M").to_string(), "duration": "4h"});
    let spec = json!({
        "clusterSelector": {"matchLabels": {"seed": namespace}},
        "maintenance": {"timeZone": "UTC", "windows": [window]},
        "budget": {"maxDisrupted": 1},
    });
    json!({"apiVersion": FLEET_API, "kind": "FleetPolicy", "metadata": {"name": namespace}, "spec": spec})
}

pub fn plan() -> Value {
    let wave = |name: &str| json!({"name": name, "clusterSelector": {"matchLabels": {"wave": name}}});
    let spec =
        json!({"className": "standard", "settle": "1s", "waves": [wave(CLUSTERS[0]), {"name": "rest"}]});
    json!({"apiVersion": FLEET_API, "kind": "RolloutPlan", "metadata": {"name": "standard"}, "spec": spec})
}
