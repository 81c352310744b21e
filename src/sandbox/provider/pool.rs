//! The LocalMachinePool controller. It keeps as many LocalMachines as the MachinePool asks for.

use std::sync::Arc;

use anyhow::Result;
use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::local::{LocalMachine, LocalMachinePool};
use capstan_api::names::{annotation, condition, label};
use capstan_api::{Index, Machine, MachinePool, MetaExt, ObjectMeta, Owner, Resource, Timestamp};
use capstan_controllers::shared::Controller;
use capstan_controllers::shared::disruption::{self, Cause, Changes};
use capstan_runtime::{Plan, ReconcileError, View, WaitingFor, Write};

use super::{FINALIZER, owner};

// Annotations on a pool's LocalMachine, which record what the pool asked for when it was created.
pub(super) const VERSION: &str = "capstan.cluster.x-k8s.io/local-version";
pub(super) const FAILURE_DOMAIN: &str = "capstan.cluster.x-k8s.io/local-failure-domain";

/// The most machines that boot at once, so that the user has time to notice a typo in `--replicas`.
const MAX_BOOTING: usize = 10;

pub(super) struct LocalMachinePoolController;

struct Snapshot {
    local: Arc<LocalMachinePool>,
    pool: Option<Arc<MachinePool>>,
    members: Vec<PoolMachine>,
}

/// One of the pool's LocalMachines, and its Machine once that exists.
struct PoolMachine {
    local: Arc<LocalMachine>,
    machine: Option<Arc<Machine>>,
}

impl Controller for LocalMachinePoolController {
    type Object = LocalMachinePool;
    const NAME: &'static str = "localmachinepool";

    async fn reconcile(
        &self,
        view: &View,
        local: &Arc<LocalMachinePool>,
    ) -> Result<Plan<LocalMachinePool>, ReconcileError> {
        let mut members = Vec::new();
        for local in view.find::<LocalMachine>(Index::owner(local.metadata.uid().to_owned())).await? {
            members.push(PoolMachine { machine: owner(view, &local.metadata).await?, local });
        }
        let snapshot = Snapshot { local: local.clone(), pool: owner(view, &local.metadata).await?, members };
        Ok(plan(&snapshot, view.now(), rand::random()))
    }

    fn conditions(local: &mut LocalMachinePool) -> &mut Conditions {
        &mut local.status.conditions
    }
}

impl PoolMachine {
    fn has_booted(&self) -> bool {
        self.local.spec.provider_id.is_some()
    }

    fn is_deleting(&self) -> bool {
        self.local.metadata.is_deleting()
            || self.machine.as_ref().is_some_and(|machine| machine.metadata.is_deleting())
    }

    /// A sort key. The machines with the highest keys are deleted first: those with the delete-machine annotation, then
    /// those that have not booted, then the newest.
    fn deletion_priority(&self) -> impl Ord + use<> {
        let is_marked =
            |machine: &Arc<Machine>| machine.metadata.annotation(annotation::DELETE_MACHINE).is_some();
        (
            self.machine.as_ref().is_some_and(is_marked),
            !self.has_booted(),
            self.local.metadata.creation_timestamp.clone(),
        )
    }

    /// Deletes the Machine and not the LocalMachine, so that the Node is drained first.
    fn delete_machine(&self, version: Option<&str>) -> Option<Write> {
        let [own, desired] =
            [self.local.metadata.annotation(VERSION), version].map(|it| it.map(str::to_owned));
        let changes = Changes::of_fields(["version"]).with_values("version", own.as_ref(), desired.as_ref());
        let cause = if own == desired { Cause::ScaleDown } else { Cause::Rollout(changes) };
        // The provider does not read the Cluster. If the Cluster has a take-over hold, the check of the finished plan
        // blocks this write.
        disruption::request(None, cause).ok()?.delete_machine(&self.machine.as_ref()?.metadata)
    }
}

fn plan(snapshot: &Snapshot, now: Timestamp, seed: u64) -> Plan<LocalMachinePool> {
    let Snapshot { local, pool, members } = snapshot;
    let mut plan = Plan::new(&**local);
    if local.metadata.is_deleting() {
        for member in members {
            plan.write(match &member.machine {
                Some(machine) => disruption::delete_with_owner(&machine.metadata),
                None => Write::delete(&LocalMachine::KIND, &member.local.metadata),
            });
            plan.wait(WaitingFor::Machines, "Waiting for the pool's machines to be deleted");
        }
        if members.is_empty() {
            plan.object.metadata.remove_finalizer(FINALIZER);
        }
        return plan;
    }
    let Some(pool) = pool.as_ref().filter(|pool| !pool.metadata.is_deleting()) else {
        plan.wait(WaitingFor::Owner, "Waiting for a MachinePool to own it");
        return plan;
    };
    plan.object.metadata.add_finalizer(FINALIZER);

    let ready = if pool.spec.template.spec.bootstrap.data_secret_name.is_none() {
        plan.wait(WaitingFor::Bootstrap, "Waiting for bootstrap data");
        ConditionState::no("NotCreated").with_message("Waiting for bootstrap data")
    } else {
        plan.object.status.initialization.provisioned = Some(true);
        plan.object.status.ready = Some(true);
        resize(&mut plan, pool, members, seed)
    };
    // A machine that is being deleted stays listed, or its Node would be deleted before it is drained.
    let ids: Vec<String> =
        members.iter().filter_map(|member| member.local.spec.provider_id.clone()).collect();
    let status = &mut plan.object.status;
    status.replicas = ids.len().try_into().ok();
    status.infrastructure_machine_kind = Some(LocalMachine::KIND.name.into());
    status.conditions.set(condition::READY, ready, ObservedAt::new(&local.metadata, now));
    plan.object.spec.provider_id_list = ids;
    plan
}

/// Plans the creations and deletions that move the pool towards its desired size and version, and returns the Ready
/// condition. A machine of another version is deleted only once its replacement has booted.
fn resize(
    plan: &mut Plan<LocalMachinePool>,
    pool: &MachinePool,
    members: &[PoolMachine],
    seed: u64,
) -> ConditionState {
    let desired = usize::try_from(pool.desired_replicas()).unwrap_or(0);
    let version = pool.spec.template.spec.version.as_deref();
    let mut staying: Vec<&PoolMachine> = members.iter().filter(|member| !member.is_deleting()).collect();
    staying.sort_by_key(|member| member.deletion_priority());
    let (current, outdated): (Vec<_>, Vec<_>) =
        staying.into_iter().partition(|member| member.local.metadata.annotation(VERSION) == version);
    let (kept, surplus) = current.split_at(desired.min(current.len()));
    let booted = kept.iter().filter(|member| member.has_booted()).count();
    for member in surplus.iter().chain(outdated.iter().skip(desired - booted)) {
        plan.write(member.delete_machine(version));
    }

    let mut placed: Vec<&str> =
        kept.iter().filter_map(|member| member.local.metadata.annotation(FAILURE_DOMAIN)).collect();
    let free_slots = MAX_BOOTING.saturating_sub(kept.len() - booted);
    for index in 0..free_slots.min(desired - kept.len()) {
        let domains = pool.spec.failure_domains.iter().chain(&pool.spec.template.spec.failure_domain);
        let domain =
            domains.map(String::as_str).min_by_key(|name| placed.iter().filter(|used| *used == name).count());
        placed.extend(domain);
        let member = new_member(&plan.object, pool, domain, seed.wrapping_add(index as u64));
        plan.write(Write::create(&member));
    }

    let mut message = format!("{booted} of {desired} machines have booted");
    match members.len() - kept.len() {
        0 if booted == desired => return ConditionState::yes("Ready"),
        0 => {}
        extra => message += &format!(", and {extra} must go"),
    }
    plan.wait(WaitingFor::Machines, &message);
    ConditionState::no("Resizing").with_message(message)
}

fn new_member(local: &LocalMachinePool, pool: &MachinePool, domain: Option<&str>, seed: u64) -> LocalMachine {
    // Short enough for a host name.
    let stem: String = local.metadata.name().chars().take(57).collect();
    let mut metadata = ObjectMeta {
        name: Some(format!("{}-{:05x}", stem.trim_end_matches('.'), seed % 0x10_0000)),
        namespace: local.metadata.namespace.clone(),
        ..ObjectMeta::default()
    };
    metadata.set_label(label::CLUSTER_NAME, &pool.spec.cluster_name);
    metadata.set_label(label::POOL_NAME, &label::value_for(pool.metadata.name()));
    for (key, value) in [(VERSION, pool.spec.template.spec.version.as_deref()), (FAILURE_DOMAIN, domain)] {
        if let Some(value) = value {
            metadata.set_annotation(key, value);
        }
    }
    metadata.add_finalizer(FINALIZER);
    // The member's Machine becomes its controller.
    Owner::of(local).add_to(&mut metadata);
    LocalMachine { metadata, ..LocalMachine::default() }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn decode<T: serde::de::DeserializeOwned>(value: Value) -> Arc<T> {
        Arc::new(serde_json::from_value(value).unwrap())
    }

    /// A member's name says what it is like. Later ones are younger.
    fn snapshot(replicas: i32, members: &[&str]) -> Snapshot {
        let member = |(age, name): (usize, &&str)| {
            let when = |word: &str, value: Value| if name.contains(word) { value } else { Value::Null };
            let time = json!(format!("2026-01-01T00:00:{age:02}Z"));
            let version = if name.contains("old") { "v1.33.0" } else { "v1.34.0" };
            let machine = json!({"metadata": {
                "name": name,
                "deletionTimestamp": when("leaving", time.clone()),
                "annotations": when("marked", json!({annotation::DELETE_MACHINE: ""})),
            }});
            let annotations = json!({VERSION: version, FAILURE_DOMAIN: "a"});
            let local = json!({
                "metadata": {"name": name, "creationTimestamp": time, "annotations": annotations},
                "spec": {"providerID": (!name.contains("booting")).then_some(name)},
            });
            PoolMachine {
                local: decode(local),
                machine: (!name.contains("unowned")).then(|| decode(machine)),
            }
        };
        let template = json!({"spec": {"version": "v1.34.0", "bootstrap": {"dataSecretName": "data"}}});
        let spec = json!({"replicas": replicas, "failureDomains": ["a", "b"], "template": template});
        Snapshot {
            local: decode(json!({"metadata": {"name": "p", "uid": "1"}})),
            pool: Some(decode(json!({"metadata": {"name": "p"}, "spec": spec}))),
            members: members.iter().enumerate().map(member).collect(),
        }
    }

    fn writes(snapshot: &Snapshot) -> Vec<String> {
        let describe = |write: &Write| match write.body() {
            Some(body) => {
                format!("create in {}", body["metadata"]["annotations"][FAILURE_DOMAIN].as_str().unwrap())
            }
            None => write.to_string(),
        };
        plan(snapshot, Timestamp::UNIX_EPOCH, 0).writes().map(describe).collect()
    }

    #[test]
    fn the_pool_moves_towards_its_size_and_version() {
        let cases: &[(i32, &[&str], &[&str])] = &[
            (2, &["x", "y"], &[]),
            (3, &["x"], &["create in b", "create in a"]),
            (1, &["x", "y"], &["delete Machine y"]),
            (1, &["marked", "y"], &["delete Machine marked"]),
            (1, &["booting", "y"], &["delete Machine booting"]),
            (1, &["x", "unowned"], &[]),
            (1, &["leaving", "y"], &[]),
            (1, &["leaving"], &["create in a"]),
            (-1, &["x"], &["delete Machine x"]),
            (1, &["old"], &["create in a"]),
            (1, &["old", "booting"], &[]),
            (2, &["old1", "old2", "x", "booting"], &["delete Machine old2"]),
        ];
        for (replicas, members, expected) in cases {
            assert_eq!(writes(&snapshot(*replicas, members)), *expected, "{replicas} from {members:?}");
        }
    }

    #[test]
    fn only_a_few_machines_boot_at_once() {
        assert_eq!(writes(&snapshot(5000, &["x", "booting"])).len(), MAX_BOOTING - 1);
    }

    #[test]
    fn a_member_is_listed_from_its_boot_until_it_is_gone() {
        let planned = plan(&snapshot(2, &["booting", "leaving", "x"]), Timestamp::UNIX_EPOCH, 0).object;
        assert_eq!(planned.spec.provider_id_list, ["leaving", "x"]);
        assert_eq!(planned.status.replicas, Some(2));
        let ready = planned.status.conditions.state(condition::READY);
        assert_eq!(ready.message, "1 of 2 machines have booted, and 1 must go");
    }

    #[test]
    fn a_deleted_pool_keeps_its_finalizer_until_its_members_are_gone() {
        let metadata = json!({"deletionTimestamp": "2026-01-01T00:00:00Z", "finalizers": [FINALIZER]});
        let deleted =
            |members| Snapshot { local: decode(json!({"metadata": metadata})), ..snapshot(2, members) };
        let keeps_finalizer = |members| {
            plan(&deleted(members), Timestamp::UNIX_EPOCH, 0).object.metadata.has_finalizer(FINALIZER)
        };
        assert_eq!(writes(&deleted(&["x", "unowned"])), ["delete Machine x", "delete LocalMachine unowned"]);
        assert!(keeps_finalizer(&["leaving"]) && !keeps_finalizer(&[]));
    }
}
