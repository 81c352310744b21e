//! Describes one admission webhook: its kind, its rules, and its entry in a webhook configuration.

use capstan_api::{Kind, Resource};

use super::defaults::Defaults;
use super::field::Field;
use super::findings::Findings;
use super::related::{ObjectsToRead, RelatedObjects};

/// Sets defaults. It takes the new object and the stored object, which is unset on creation.
type Defaulter = fn(&Field, &Field, &mut Defaults);
/// Validates an object by itself.
type Validator = fn(&Field, &mut Findings);
/// Validates an update. It takes the new object and the stored object.
type ChangeValidator = fn(&Field, &Field, &mut Findings);
/// Says which other objects to read. It takes the new object and the stored object.
type NeedsFinder = fn(&Field, &Field) -> ObjectsToRead;

/// One entry of a webhook configuration.
pub struct Hook {
    pub kind: Kind,
    pub(super) rules: Rules,
    /// Validates a Scale. A write to the `scale` subresource does not go through the webhooks for the object itself.
    pub(super) validate_scale: Option<Validator>,
    /// The rules that depend on other objects, and the function that says which objects those are.
    pub(super) fact_rules: Option<(NeedsFinder, RelatedObjectRules)>,
    /// Whether the hook also receives deletions. Only `fact_rules` run on a deletion, with the new object unset.
    validates_deletion: bool,
}

/// Rules that take the new object, the stored object, and the other objects that were read for them.
#[derive(Clone, Copy)]
pub(super) enum RelatedObjectRules {
    Defaults(fn(&Field, &Field, &RelatedObjects, &mut Defaults)),
    Checks(fn(&Field, &Field, &RelatedObjects, &mut Findings)),
}

pub(super) enum Rules {
    Mutating(Defaulter),
    Validating(Validator, Option<ChangeValidator>),
}

impl Hook {
    const fn new<R: Resource>(rules: Rules) -> Self {
        Self { kind: R::KIND, rules, validate_scale: None, fact_rules: None, validates_deletion: false }
    }

    pub(super) const fn mutating<R: Resource>(default: Defaulter) -> Self {
        Self::new::<R>(Rules::Mutating(default))
    }

    pub(super) const fn validating<R: Resource>(
        validate: Validator,
        validate_change: Option<ChangeValidator>,
    ) -> Self {
        Self::new::<R>(Rules::Validating(validate, validate_change))
    }

    pub(super) const fn with_related_objects(
        mut self,
        objects_to_read: NeedsFinder,
        rules: RelatedObjectRules,
    ) -> Self {
        self.fact_rules = Some((objects_to_read, rules));
        self
    }

    pub(super) const fn with_deletion(mut self) -> Self {
        self.validates_deletion = true;
        self
    }

    pub(super) const fn with_scale(mut self, validate: Validator) -> Self {
        self.validate_scale = Some(validate);
        self
    }

    pub fn operations(&self) -> &'static [&'static str] {
        if self.validates_deletion { &["CREATE", "UPDATE", "DELETE"] } else { &["CREATE", "UPDATE"] }
    }

    pub fn resources(&self) -> Vec<String> {
        let scale = self.validate_scale.map(|_| format!("{}/scale", self.kind.plural));
        [self.kind.plural.to_string()].into_iter().chain(scale).collect()
    }

    pub fn is_mutating(&self) -> bool {
        matches!(self.rules, Rules::Mutating(_))
    }

    pub fn name(&self) -> String {
        let purpose = if self.is_mutating() { "default" } else { "validation" };
        format!("{purpose}.{}.{}", self.kind.name.to_lowercase(), self.kind.group)
    }

    pub fn path(&self) -> String {
        let Kind { group, version, name, .. } = &self.kind;
        let verb = if self.is_mutating() { "mutate" } else { "validate" };
        format!("/{verb}-{}-{version}-{}", group.replace('.', "-"), name.to_lowercase())
    }
}
