//! Decides a class's owner references and status.

use std::collections::HashSet;

use super::{Named, Observed};
use crate::api::cluster_class::ClusterClassSpec;
use crate::api::conditions::{Severity, Stamp, Verdict};
use crate::api::variable::{VariableSource, VariableStatus};
use crate::api::{ClusterClass, MetaExt, TemplateRef};
use crate::contract::Referent;
use crate::runtime::{Owner, Plan, WaitingFor, Write};
use crate::topology::variables;

const VARIABLES_READY: &str = "VariablesReady";
const LEGACY_VARIABLES_READY: &str = "VariablesReconciled";
const REF_VERSIONS_UP_TO_DATE: &str = "RefVersionsUpToDate";
const TEMPLATES_AVAILABLE: &str = "TemplatesAvailable";
const TEMPLATE_MISSING: &str = "TemplateMissing";

pub(super) fn plan(observed: &Observed) -> Plan<ClusterClass> {
    let class = &*observed.class;
    let mut plan = Plan::new(class);
    if class.metadata.is_deleting() {
        return plan;
    }
    own_templates(observed, &mut plan);

    let (variables, versions) = (variables_ready(&class.spec), versions_up_to_date(&observed.templates));
    if !variables.is_true() {
        plan.wait(WaitingFor::ValidSpec, &variables.message);
    } else if observed.templates.iter().any(|named| named.template.found().is_none()) {
        plan.wait(WaitingFor::ReadableObject, &versions.message);
    }

    let templates = templates_available(observed, &mut plan);

    let (status, stamp) = (&mut plan.object.status, Stamp::new(&class.metadata, observed.now));
    status.observed_generation = class.metadata.generation;
    status.variables = definitions(&class.spec);
    let legacy = &mut status.deprecated.v1beta1.conditions;
    legacy.set(LEGACY_VARIABLES_READY, variables.clone(), Severity::Error, stamp);
    let reason = versions.reason.replace("RefVersionsNotUpToDate", "OutdatedRefVersions");
    legacy.set(REF_VERSIONS_UP_TO_DATE, Verdict { reason, ..versions.clone() }, Severity::Warning, stamp);
    status.conditions.set(VARIABLES_READY, variables, stamp);
    status.conditions.set(REF_VERSIONS_UP_TO_DATE, versions, stamp);
    status.conditions.set(TEMPLATES_AVAILABLE, templates, stamp);
    plan
}

/// Each loss gets one event. A new class's templates may simply come later in its manifest, which is no news.
fn templates_available(observed: &Observed, plan: &mut Plan<ClusterClass>) -> Verdict {
    let Some(message) = lacking(&observed.templates) else { return Verdict::yes(TEMPLATES_AVAILABLE) };
    if let Some(last) = observed.class.status.conditions.get(TEMPLATES_AVAILABLE) {
        for line in message.lines().filter(|line| last.message.lines().all(|known| known != *line)) {
            plan.warn(TEMPLATE_MISSING, line.trim_start_matches("* "));
        }
    }
    Verdict::no(TEMPLATE_MISSING).saying(message)
}

fn lacking(templates: &[Named]) -> Option<String> {
    bullets(templates.iter().filter_map(|named| match &named.template {
        Referent::Found(_) => None,
        Referent::Absent(kind, key) => Some(format!("{} {} does not exist", kind.name, key.name)),
        Referent::Unusable(unusable) => Some(unusable.message.clone()),
    }))
}

/// Classes can share a template, so none controls it.
fn own_templates(observed: &Observed, plan: &mut Plan<ClusterClass>) {
    // One template can be named at two versions.
    let mut seen = HashSet::new();
    let found = observed.templates.iter().filter_map(|named| named.template.found());
    for template in found.filter(|it| !it.metadata.is_deleting() && seen.insert(it.metadata.uid())) {
        let mut wanted = template.metadata.clone();
        Owner::of(&*observed.class).add_to(&mut wanted);
        plan.write_apart(Write::edit_metadata(&template.kind, &template.metadata, &wanted));
    }
}

fn definitions(spec: &ClusterClassSpec) -> Vec<VariableStatus> {
    let mut all: Vec<VariableStatus> = (spec.variables.iter())
        .map(|variable| VariableStatus {
            name: variable.name.clone(),
            definitions_conflict: Some(false),
            definitions: vec![VariableSource { from: "inline".to_owned(), terms: variable.terms.clone() }],
        })
        .collect();
    all.sort_by(|a, b| a.name.cmp(&b.name));
    all
}

/// Admission refuses all of this, but a class can be older than the webhooks.
fn variables_ready(spec: &ClusterClassSpec) -> Verdict {
    let failed = Verdict::no("VariableDiscoveryFailed");
    if let Some(field) = spec.extension_field() {
        return failed.saying(format!("{field} needs a Runtime Extension, which Capstan does not support"));
    }
    let faults = crate::limits::blocking(|| variables::check_definitions(&spec.variables))
        .into_iter()
        .filter(|it| it.reason.is_some());
    match bullets(faults.map(|objection| objection.fault.to_string())) {
        Some(message) => failed.saying(message),
        None => Verdict::yes(VARIABLES_READY),
    }
}

fn versions_up_to_date(templates: &[Named]) -> Verdict {
    if let Some(message) = lacking(templates) {
        return Verdict::unknown("WaitingForTemplates").saying(message);
    }
    let outdated = templates.iter().filter_map(|named| {
        let TemplateRef { api_version, kind, name } = &named.reference;
        let latest = named.latest.as_ref().filter(|latest| *latest != api_version)?;
        Some(format!("{kind} {name} is named at {api_version}, and its provider is at {latest}"))
    });
    match bullets(outdated) {
        Some(message) => Verdict::no("RefVersionsNotUpToDate").saying(message),
        None => Verdict::yes(REF_VERSIONS_UP_TO_DATE),
    }
}

fn bullets(lines: impl Iterator<Item = String>) -> Option<String> {
    let mut lines: Vec<String> = lines.map(|line| format!("* {line}")).collect();
    lines.dedup();
    (!lines.is_empty()).then(|| lines.join("\n"))
}
