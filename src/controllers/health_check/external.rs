//! External remediation. The health check creates a request object from a template, named after the Machine, and
//! another controller acts on it.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::contract::{ExternalLookup, ExternalObject};
use capstan_api::names::label;
use capstan_api::{Machine, MetaExt, Owner};
use capstan_runtime::{View, Wait, WaitingFor, Write};
use serde_json::json;

use super::Observed;
use crate::shared::ClusterApiView;
use crate::shared::replica::{ResolvedTemplate, TemplateLookup};

pub(super) struct ExternalRemediation {
    /// The template for new requests, or why none can be created.
    pub template: Result<ResolvedTemplate, Wait>,
    /// The requests that exist, by the name of their Machine.
    pub requests: BTreeMap<String, ExternalObject<()>>,
}

impl ExternalRemediation {
    pub(super) async fn observe(view: &View, observed: &Observed) -> Result<Option<Self>, Wait> {
        let Some(reference) = &observed.check.spec.remediation.template_ref else { return Ok(None) };
        let source =
            TemplateLookup::observe_at(view, &observed.check.metadata.key().namespace, reference).await?;
        let mut external =
            Self { template: source.resolve(WaitingFor::ValidSpec), requests: BTreeMap::new() };
        let Ok(kind) = source.instance_kind else { return Ok(Some(external)) };
        // A Machine that has just left the selector may have a request to withdraw.
        let mut names: BTreeSet<&str> = observed.check.status.targets.iter().map(String::as_str).collect();
        names.extend(observed.selected().map(|machine| machine.metadata.name()));
        for name in names {
            let key = observed.check.metadata.key().sibling(name);
            match view.external_of_kind::<()>(kind.clone(), key.clone()).await {
                ExternalLookup::Found(request) => _ = external.requests.insert(key.name, *request),
                ExternalLookup::Absent(..) => {}
                ExternalLookup::Unusable(cause) => {
                    external.template = Err(Wait::new(WaitingFor::ReadableObject, cause.message))
                }
            }
        }
        Ok(Some(external))
    }

    pub(super) fn request_for(&self, machine: &Machine) -> Option<&ExternalObject<()>> {
        self.requests.get(machine.metadata.name())
    }

    /// Creates a request. The Machine owns it, so that it is garbage collected with the Machine.
    pub(super) fn create_request(&self, machine: &Machine) -> Option<Write> {
        let ResolvedTemplate { kind, metadata, spec } = self.template.as_ref().ok()?;
        let mut metadata = metadata.clone();
        metadata.name.clone_from(&machine.metadata.name);
        metadata.set_label(label::CLUSTER_NAME, &machine.spec.cluster_name);
        Owner::of(machine).add_to(&mut metadata);
        Some(Write::create_untyped(kind, json!({"metadata": metadata, "spec": spec})))
    }

    /// Deletes the Machine's request, if the Machine owns it. A request that a person created has no such owner, and is
    /// kept.
    pub(super) fn delete_request(&self, machine: &Machine) -> Option<Write> {
        let request = self.request_for(machine)?;
        let is_ours = request.metadata.owners().iter().any(|owner| Owner::of(machine).is_named_by(owner));
        Write::delete(&request.kind, &request.metadata).filter(|_| is_ours)
    }
}
