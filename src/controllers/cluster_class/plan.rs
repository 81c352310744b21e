//! Decides a ClusterClass's status, and the owner references of its templates.

use std::collections::HashSet;
use std::sync::Arc;

use capstan_api::conditions::{ConditionState, ObservedAt, Severity};
use capstan_api::contract::ExternalLookup;
use capstan_api::{ClusterClass, MetaExt, Owner, TemplateRef, Timestamp};
use capstan_extensions::QueryError;
use capstan_runtime::{Plan, WaitingFor, Write};

use super::bullets;
use super::variables::{self, Discovered};

const REF_VERSIONS_UP_TO_DATE: &str = "RefVersionsUpToDate";
const TEMPLATES_AVAILABLE: &str = "TemplatesAvailable";
const TEMPLATE_MISSING: &str = "TemplateMissing";

pub(super) struct Observed {
    pub class: Arc<ClusterClass>,
    pub templates: Vec<ReferencedTemplate>,
    pub discovered: Result<Discovered, QueryError>,
    pub now: Timestamp,
}

/// A template that the class refers to.
pub(super) struct ReferencedTemplate {
    pub reference: TemplateRef,
    pub template: ExternalLookup<()>,
    /// The `apiVersion` that the contract label on the template's CRD selects. `None` if the label selects none.
    pub latest_api_version: Option<String>,
}

pub(super) fn plan(observed: &Observed) -> Plan<ClusterClass> {
    let class = &*observed.class;
    let mut plan = Plan::new(class);
    if class.metadata.is_deleting() {
        return plan;
    }
    own_templates(observed, &mut plan);

    let discovered = match &observed.discovered {
        Ok(discovered) => Ok(discovered),
        Err(QueryError::Failed(wait)) => Err(wait.message.as_str()),
        // The topologies see from `observedGeneration` whether the present status still applies.
        Err(QueryError::Pending(wait)) => {
            plan.wait(wait.reason, wait);
            return plan;
        }
    };
    let variables = variables::report(&mut plan.object, discovered, observed.now);
    let versions = versions_up_to_date(&observed.templates);
    if !variables.is_true() {
        plan.wait(
            if discovered.is_ok() { WaitingFor::ValidSpec } else { WaitingFor::Extension },
            &variables.message,
        );
    } else if observed.templates.iter().any(|referenced| referenced.template.found().is_none()) {
        plan.wait(WaitingFor::ReadableObject, &versions.message);
    }

    let templates = templates_available(observed, &mut plan);

    let (status, observed_at) = (&mut plan.object.status, ObservedAt::new(&class.metadata, observed.now));
    let legacy = &mut status.deprecated.v1beta1.conditions;
    let reason = versions.reason.replace("RefVersionsNotUpToDate", "OutdatedRefVersions");
    legacy.set(
        REF_VERSIONS_UP_TO_DATE,
        ConditionState { reason, ..versions.clone() },
        Severity::Warning,
        observed_at,
    );
    status.conditions.set(REF_VERSIONS_UP_TO_DATE, versions, observed_at);
    status.conditions.set(TEMPLATES_AVAILABLE, templates, observed_at);
    plan
}

/// Each template that goes missing gets one event. A new class gets none, because its templates may simply come later
/// in the same manifest.
fn templates_available(observed: &Observed, plan: &mut Plan<ClusterClass>) -> ConditionState {
    let Some(message) = missing_templates(&observed.templates) else {
        return ConditionState::yes(TEMPLATES_AVAILABLE);
    };
    if let Some(last) = observed.class.status.conditions.get(TEMPLATES_AVAILABLE) {
        for line in message.lines().filter(|line| last.message.lines().all(|known| known != *line)) {
            plan.condition_warning(TEMPLATE_MISSING, line.trim_start_matches("* "));
        }
    }
    ConditionState::no(TEMPLATE_MISSING).with_message(message)
}

/// A message that lists the templates that do not exist or cannot be read. `None` if there are none.
fn missing_templates(templates: &[ReferencedTemplate]) -> Option<String> {
    bullets(templates.iter().filter_map(|referenced| match &referenced.template {
        ExternalLookup::Found(_) => None,
        ExternalLookup::Absent(kind, key) => Some(format!("{} {} does not exist", kind.name, key.name)),
        ExternalLookup::Unusable(unusable) => Some(unusable.message.clone()),
    }))
}

/// Several classes can share a template, so none of them is its controlling owner.
fn own_templates(observed: &Observed, plan: &mut Plan<ClusterClass>) {
    // A class can refer to the same template at two API versions.
    let mut seen = HashSet::new();
    let found = observed.templates.iter().filter_map(|referenced| referenced.template.found());
    for template in found.filter(|it| !it.metadata.is_deleting() && seen.insert(it.metadata.uid())) {
        let mut desired = template.metadata.clone();
        Owner::of(&*observed.class).add_to(&mut desired);
        plan.add_write_chain(Write::edit_metadata(&template.kind, &template.metadata, &desired));
    }
}

fn versions_up_to_date(templates: &[ReferencedTemplate]) -> ConditionState {
    if let Some(message) = missing_templates(templates) {
        return ConditionState::unknown("WaitingForTemplates").with_message(message);
    }
    let outdated = templates.iter().filter_map(|referenced| {
        let TemplateRef { api_version, kind, name } = &referenced.reference;
        let latest = referenced.latest_api_version.as_ref().filter(|latest| *latest != api_version)?;
        Some(format!("{kind} {name} is named at {api_version}, and its provider is at {latest}"))
    });
    match bullets(outdated) {
        Some(message) => ConditionState::no("RefVersionsNotUpToDate").with_message(message),
        None => ConditionState::yes(REF_VERSIONS_UP_TO_DATE),
    }
}
