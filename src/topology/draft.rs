//! A unit's templates while the patches are applied to them.

use capstan_api::cluster_class::Patch;
use capstan_api::{TemplateMeta, TemplateRef};
use capstan_limits::weight;
use serde_json::{Value, json};

use crate::names::UnitNames;
use crate::unit::{ClusterBlueprint, RefField, UnitRole};
use crate::{builtins, control_plane, objects, patches, workers};

pub struct Draft<'a> {
    pub(super) role: UnitRole<'a>,
    pub(super) version: &'a str,
    pub(super) names: UnitNames,
    /// The unit's entry in the variable `builtin`. It is null for the infrastructure cluster.
    pub(super) builtin: Value,
    pub(super) templates: Vec<DraftTemplate<'a>>,
}

pub(super) struct DraftTemplate<'a> {
    /// `None` for the template of the unit's main object.
    pub field: Option<RefField>,
    pub reference: &'a TemplateRef,
    /// The whole template, as the patches so far have left it.
    pub document: Value,
}

impl Draft<'_> {
    /// The estimated number of bytes that the templates take in memory.
    pub fn weight(&self) -> usize {
        self.templates.iter().map(|template| weight::of_value(&template.document)).sum()
    }

    pub(super) fn take(&mut self, field: Option<RefField>) -> Value {
        let template = self.templates.iter_mut().find(|template| template.field == field);
        template.map(|template| template.document.take()).unwrap_or_default()
    }
}

impl<'a> ClusterBlueprint<'a> {
    /// The unit's templates before any patch.
    pub fn draft(
        &self,
        role: UnitRole<'a>,
        version: &'a str,
        names: &UnitNames,
    ) -> Result<Draft<'a>, String> {
        let (builtin, main_metadata) = match role {
            UnitRole::Infrastructure => (Value::Null, TemplateMeta::default()),
            UnitRole::ControlPlane => {
                (control_plane::builtin(self, version, names)?, control_plane::metadata(self))
            }
            UnitRole::Deployment(..) | UnitRole::Pool(..) => {
                (workers::builtin(self, role, version, names), TemplateMeta::default())
            }
        };
        let referenced =
            role.referenced_templates(self.class).into_iter().map(|(field, it)| (Some(field), it));
        let mut templates = Vec::new();
        for (field, reference) in referenced.chain(role.main_template(self.class).map(|it| (None, it))) {
            let mut document = self.template(reference)?.object.fields.0.clone();
            // If an object is made from the template, the patches see the metadata that the object will have.
            if field.is_none() || !role.has_templates() {
                let metadata = objects::instance_metadata(self, role, reference, &main_metadata)?;
                objects::set(&mut document, &["spec", "template", "metadata"], json!(metadata));
            }
            templates.push(DraftTemplate { field, reference, document });
        }
        Ok(Draft { role, version, names: names.clone(), builtin, templates })
    }

    /// Applies some of the class's inline patches.
    pub fn patch_inline(&self, draft: &mut Draft<'_>, inline: &[Patch]) -> Result<(), String> {
        let variables = builtins::for_inline_patches(self, draft.role, &draft.builtin);
        capstan_limits::spend_on_copy(weight::of_value(&variables))?;
        for DraftTemplate { reference, document, .. } in &mut draft.templates {
            patches::apply(self, inline, draft.role.purpose(), reference, &variables, document)?;
        }
        Ok(())
    }
}
