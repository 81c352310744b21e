//! Finds out whether each outdated Machine is to be replaced, or updated in place.

use std::collections::BTreeMap;

use capstan_api::contract::{ExternalLookup, ExternalObject, WholeObject};
use capstan_api::hooks::Hook;
use capstan_api::names::annotation;
use capstan_api::{Cluster, Machine, MachineSpec, MetaExt, Resource, pki, version};
use capstan_extensions::{Extensions, QueryError};
use capstan_runtime::{View, Wait, WaitingFor, dry_run};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::up_to_date::{self, DesiredSpec};
use super::{next_machine, waiting};
use crate::control_plane::bootstrap::{self, kubeadm_config};
use crate::control_plane::observed::{Observed, machines};
use crate::shared::in_place::Method;
use crate::shared::in_place::question::{self, Subject};
use crate::shared::replica::{MachineFactory, ObservedMachine, ResolvedTemplate};

/// By the Machine's name. A Machine that is not listed is replaced, if it is outdated.
pub(crate) async fn observe(
    view: &View,
    extensions: &Extensions,
    observed: &Observed,
    cluster: &Cluster,
) -> BTreeMap<String, Method> {
    // While the rollout waits, the next Machine has the running version, and the extension must not be asked about that.
    if waiting::delay(observed).is_some() {
        return BTreeMap::new();
    }
    let (desired, mut methods) = (DesiredSpec::of(observed), BTreeMap::new());
    for owned in observed.owned_machines.iter().filter(|owned| !owned.machine.metadata.is_deleting()) {
        let changed = up_to_date::update_for(&desired, owned, observed.now).replaced_fields().to_vec();
        // A Machine without a Node has no host to update or to keep.
        if changed.is_empty() || owned.machine.status.node_ref.is_none() {
            continue;
        }
        let asker = Asker { view, extensions, observed, cluster, owned };
        let (owner, cluster) = (&observed.control_plane.metadata, Some(cluster));
        let method = match asker.refused_fields(&changed).await {
            Ok(Some(fields)) if fields.is_empty() => Method::InPlace,
            Ok(Some(fields)) => Method::refused(&fields, owner, cluster),
            Ok(None) => Method::refused(&changed, owner, cluster),
            Err(error) => Method::Undecided(error),
        };
        methods.insert(owned.machine.metadata.name().to_owned(), method);
    }
    methods
}

struct Asker<'a> {
    view: &'a View,
    extensions: &'a Extensions,
    observed: &'a Observed,
    cluster: &'a Cluster,
    owned: &'a ObservedMachine,
}

/// The spec that a dry run gave, or `None` if the provider refused the change.
type DryRun = Mutex<Option<Option<Value>>>;

impl Asker<'_> {
    /// `None` if there is nothing to ask, or nobody.
    async fn refused_fields(&self, changed: &[&str]) -> Result<Option<Vec<String>>, QueryError> {
        let (Self { view, extensions, observed, owned, .. }, machine) = (self, &*self.owned.machine);
        let needs_new_host = |field: &&str| {
            field.starts_with("spec.rollout")
                || [up_to_date::MACHINE_AGE, pki::CERTIFICATES_FIELD].contains(field)
        };
        if changed.iter().any(needs_new_host) {
            return Ok(None);
        }
        let namespace = machine.metadata.key().namespace;
        let Some(handler) = extensions.only_handler(view, Hook::CanUpdateMachine, &namespace).await? else {
            return Ok(None);
        };
        let desired_machine = next_machine::desired_next_machine(observed, self.cluster);
        let factory = next_machine::machine_factory(observed, &desired_machine)?;
        let desired_spec =
            MachineSpec { version: desired_machine.spec.version.clone(), ..machine.spec.clone() };
        let mut subjects = vec![Subject {
            field: "machine",
            current: question::object(&Machine::KIND, &machine.metadata, &json!(machine.spec)),
            desired: question::object(&Machine::KIND, &machine.metadata, &json!(desired_spec)),
            compared: &["/spec/version", "/spec/failureDomain"],
        }];
        for (field, lookup, template) in [
            ("infrastructureMachine", &owned.infrastructure, Some(&factory.infrastructure)),
            ("bootstrapConfig", &owned.bootstrap, factory.bootstrap.as_ref()),
        ] {
            let live = lookup.as_ref().and_then(ExternalLookup::found);
            let is_same_kind = |(live, template): &(&ExternalObject<WholeObject>, &ResolvedTemplate)| {
                (&live.kind.group, &live.kind.name) == (&template.kind.group, &template.kind.name)
            };
            let Some((live, template)) = live.zip(template).filter(is_same_kind) else { return Ok(None) };
            let is_kubeadm_config = field == "bootstrapConfig" && observed.kind.is_kubeadm_control_plane();
            let specs = if is_kubeadm_config {
                self.kubeadm_specs()
            } else {
                self.specs(&factory, template, live).await?
            };
            let Some(specs) = specs else { return Ok(Some(vec![format!("{} spec", live.kind.name)])) };
            let [current, desired] = specs.map(|spec| question::object(&live.kind, &live.metadata, &spec));
            subjects.push(Subject { field, current, desired, compared: &["/spec"] });
        }
        question::refused_fields(view, extensions, &handler, &subjects).await.map(Some)
    }

    /// The current and the desired spec of a KubeadmControlPlane's KubeadmConfig.
    fn kubeadm_specs(&self) -> Option<[Value; 2]> {
        let control_plane = &self.observed.control_plane;
        let spec = bootstrap::kubeadm_spec(&control_plane.spec.bootstrap).ok()??;
        let (config, version) =
            (machines::kubeadm_spec(self.owned)?, version::parse(&control_plane.spec.version));
        let specs = kubeadm_config::for_comparison(&config, &spec, version.as_ref()).map(|it| json!(it));
        let is_unchanged =
            self.owned.bootstrap.as_ref()?.found()?.metadata.annotation(annotation::BOOTSTRAP_DIGEST)
                == Some(&bootstrap::spec_digest(&control_plane.spec.bootstrap));
        Some(if is_unchanged { [specs[0].clone(), specs[0].clone()] } else { specs })
    }

    /// The current and the desired spec of a provider's object. The desired one comes from a dry run, so it has the
    /// provider's defaults and the fields that the provider has filled in. `None` if the provider refuses the change.
    async fn specs(
        &self,
        factory: &MachineFactory<'_>,
        template: &ResolvedTemplate,
        live: &ExternalObject<WholeObject>,
    ) -> Result<Option<[Value; 2]>, Wait> {
        let (current, key) = (&live.fields.0["spec"], live.metadata.key());
        if template.is_origin_of(&live.metadata) {
            return Ok(Some([current.clone(), current.clone()]));
        }
        let memo = self.view.memo::<DryRun>(&(live.metadata.uid(), current, &template.spec));
        if memo.lock().is_none() {
            let mut intent = factory.intent_for(template, &self.owned.machine, &key);
            intent["metadata"]["uid"] = live.metadata.uid().into();
            let manager = factory.desired_machine.managers.main;
            let desired = match dry_run(self.view.client(), manager, &template.kind, &key, intent).await {
                Ok(mut object) => Some(object["spec"].take()),
                Err(error) if matches!(error.code(), Some(400 | 403 | 422)) => None,
                Err(error) => {
                    return Err(Wait::new(
                        WaitingFor::ApiServer,
                        format!("The dry run of {} failed: {error}", live.title()),
                    ));
                }
            };
            *memo.lock() = Some(desired);
        }
        let desired = memo.lock().clone().flatten();
        Ok(desired.map(|desired| [current.clone(), desired]))
    }
}
