//! The ClusterClass controller: makes a class an owner of its templates, so that they are moved and deleted with it,
//! discovers its variables, and reports what is wrong with the class.

mod plan;
#[cfg(test)]
mod tests;
mod variables;

use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::conditions::Conditions;
use capstan_api::contract::ExternalLookup;
use capstan_api::{ClusterClass, Key, MetaExt, TemplateRef};
use capstan_extensions::Extensions;
use capstan_runtime::{Plan, ReconcileError, View, Wait};

use self::plan::{Observed, ReferencedTemplate};
pub(super) use self::variables::with_discovered_variables;
use crate::shared::{ClusterApiView, Controller, ControllerGroup, external};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most ClusterClasses that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    clusterclass_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup) {
        controllers.add(
            ClusterClassController { extensions: controllers.extensions.clone() },
            self.clusterclass_concurrency,
        );
    }
}

struct ClusterClassController {
    extensions: Extensions,
}

impl Controller for ClusterClassController {
    type Object = ClusterClass;
    const NAME: &'static str = "clusterclass";

    async fn reconcile(
        &self,
        view: &View,
        class: &Arc<ClusterClass>,
    ) -> Result<Plan<ClusterClass>, ReconcileError> {
        let mut templates = Vec::new();
        for reference in template_refs(&class.spec) {
            templates.push(observe(view, class.metadata.key().sibling(&reference.name), reference).await?);
        }
        let discovered = variables::discover(view, &self.extensions, class).await;
        Ok(plan::plan(&Observed { class: class.clone(), templates, discovered, now: view.now() }))
    }

    fn conditions(class: &mut ClusterClass) -> &mut Conditions {
        &mut class.status.conditions
    }

    /// A ClusterClass does not belong to a single Cluster, whatever its labels say.
    fn cluster_name(_class: &ClusterClass) -> Option<&str> {
        None
    }
}

/// Every template that the class refers to, including the remediation templates of its health checks, without
/// duplicates.
fn template_refs(spec: &ClusterClassSpec) -> Vec<&TemplateRef> {
    let workers = spec.workers.machine_deployments.iter().map(|it| &it.health_check.remediation.remediation);
    let remediations = workers.chain([&spec.control_plane.health_check.remediation]);
    let mut all: Vec<&TemplateRef> = spec.templates().into_iter().map(|(_, reference)| reference).collect();
    all.extend(remediations.filter_map(|remediation| remediation.template_ref.as_ref()));
    all.sort_by_key(|it| (&it.kind, &it.name, &it.api_version));
    all.dedup();
    all
}

async fn observe(view: &View, key: Key, reference: &TemplateRef) -> Result<ReferencedTemplate, Wait> {
    let (template, latest_api_version) =
        match external::kind_at(view, &reference.api_version, &reference.kind).await? {
            Ok(provider) => {
                let latest_api_version =
                    view.provider_kind(&provider.kind.group, &reference.kind).await?.ok();
                (
                    view.external_of_kind(provider, key).await,
                    latest_api_version.map(|it| it.kind.api_version()),
                )
            }
            Err(unusable) => (ExternalLookup::Unusable(unusable), None),
        };
    Ok(ReferencedTemplate { reference: reference.clone(), template, latest_api_version })
}

fn bullets(lines: impl Iterator<Item = String>) -> Option<String> {
    let mut lines: Vec<String> = lines.map(|line| format!("* {line}")).collect();
    lines.dedup();
    (!lines.is_empty()).then(|| lines.join("\n"))
}
