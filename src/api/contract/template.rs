//! Providers' templates, and the objects made from them.

use serde_json::{Map, Value};

use super::{ContractFields, ExternalObject, FieldReader};
use crate::names::annotation;
use crate::{MetaExt, ObjectMeta};

/// The `spec.template` of a provider's template.
#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    metadata: ObjectMeta,
    spec: Option<Map<String, Value>>,
}

impl ContractFields for Template {
    fn read(fields: FieldReader<'_>) -> Result<Self, String> {
        let metadata = ObjectMeta {
            labels: fields.at("spec.template.metadata.labels")?,
            annotations: fields.at("spec.template.metadata.annotations")?,
            ..ObjectMeta::default()
        };
        Ok(Self { metadata, spec: fields.at("spec.template.spec")? })
    }
}

impl Template {
    /// The kind that a template of the given kind makes.
    pub fn instance_kind(template_kind: &str) -> &str {
        template_kind.strip_suffix("Template").unwrap_or(template_kind)
    }
}

impl ExternalObject<Template> {
    /// The metadata and spec of a new object. The caller adds its owner and further labels.
    pub fn instance(&self, name: &str) -> (ObjectMeta, Option<Value>) {
        let mut metadata = self.fields.metadata.clone();
        metadata.name = Some(name.to_owned());
        metadata.namespace.clone_from(&self.metadata.namespace);
        metadata.set_annotation(annotation::CLONED_FROM_NAME, self.metadata.name());
        let group_kind = format!("{}.{}", self.kind.name, self.kind.group);
        metadata.set_annotation(annotation::CLONED_FROM_GROUP_KIND, &group_kind);
        (metadata, self.fields.spec.clone().map(Value::Object))
    }
}
