//! Converts objects between Cluster API's current API version and its older ones.
//!
//! The old versions have no Rust types. Instead, `kinds/` has a list of [`Difference`]s for each, which leads from the
//! current shape to the old one. Applied in order, the list converts an object to the old version. Applied in reverse,
//! it converts an object to the current version. Applied to the current schema, it gives the old schema.
//!
//! Fields that an old version lacks survive a round trip in an annotation: see [`conversion_data`].

mod conversion_data;
mod crd;
mod difference;
mod json_path;
mod json_text;
mod kinds;
mod representation;
mod schema_summary;
#[cfg(test)]
mod tests;

use capstan_limits::weight;
use serde_json::Value;

pub(super) use self::crd::with_old_versions;
use self::difference::{Context, Difference, Direction};
pub use self::json_text::convert_json;
use self::kinds::OLD_VERSIONS;
use self::schema_summary::SchemaSummary;
use crate::Kind;

/// The URL path of the conversion webhook.
pub const PATH: &str = "/convert";

/// Takes the group and name of a provider's kind, and returns the API version to put in a reference to it. References
/// had a version before v1beta2.
pub type ProviderVersions<'a> = &'a dyn Fn(&str, &str) -> String;

/// One old API version of one kind.
struct OldVersion {
    kind: Kind,
    /// The version, such as `v1beta1`.
    name: &'static str,
    differences: &'static [Difference],
    /// Whether objects of this version get the `conversion-data` annotation, which preserves the fields that it lacks.
    has_conversion_data: bool,
    /// The printer columns of `kubectl get`.
    columns: &'static [Column],
}

struct Column {
    name: &'static str,
    r#type: &'static str,
    path: &'static str,
    /// Whether only `kubectl get -o wide` shows the column.
    is_wide: bool,
}

/// The kinds that have an old version.
pub fn kinds() -> Vec<Kind> {
    let mut kinds: Vec<Kind> = OLD_VERSIONS.iter().map(|old| old.kind.clone()).collect();
    kinds.dedup();
    kinds
}

/// Removes the empty lists and objects that the old versions accept and the current one refuses. A stored object has
/// none, so this never changes one. It does nothing to an object of an old version, or of a provider's kind.
pub fn drop_refused_empties(kind: &Kind, object: &mut Value) {
    SchemaSummary::of(kind).drop_refused_empties(object);
}

/// Converts `object` to `api_version`. The object may be incomplete, as the API server may send one with no spec.
pub fn convert(mut object: Value, api_version: &str, versions: ProviderVersions) -> Result<Value, String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (kind, given) = (text(&object["kind"]), text(&object["apiVersion"]));
    let (from, to) = (OldVersion::find(&kind, &given)?, OldVersion::find(&kind, api_version)?);
    if given == api_version {
        return Ok(object);
    }
    let namespace = text(&object["metadata"]["namespace"]);
    let context = Context { namespace: &namespace, versions };
    if let Some(old) = from {
        old.convert_to_current(&mut object, &context)?;
    }
    if let Some(old) = to {
        old.convert_from_current(&mut object, &context)?;
    }
    Ok(object)
}

impl OldVersion {
    /// Returns `None` if `api_version` is the kind's current version, and an error if the kind or the version is
    /// unknown.
    fn find(kind: &str, api_version: &str) -> Result<Option<&'static Self>, String> {
        let mut known = OLD_VERSIONS.iter().filter(|old| old.kind.name == kind);
        if known.clone().any(|old| old.kind.api_version() == api_version) {
            return Ok(None);
        }
        let old = known.find(|old| old.api_version() == api_version);
        old.map(Some).ok_or_else(|| format!("Capstan converts no kind {kind:?} in version {api_version:?}"))
    }

    fn api_version(&self) -> String {
        format!("{}/{}", self.kind.group, self.name)
    }

    fn convert_from_current(&self, object: &mut Value, context: &Context) -> Result<(), String> {
        let has_conversion_data =
            self.has_conversion_data && weight::of_value(object) <= weight::MAX_OBJECT_BYTES;
        let current: Option<Value> = has_conversion_data.then(|| conversion_data::content(object));
        self.apply_differences(Direction::ToOld, object, context)?;
        if let Some(current) = current {
            conversion_data::attach(current, object);
        }
        Ok(())
    }

    fn convert_to_current(&self, object: &mut Value, context: &Context) -> Result<(), String> {
        let saved = conversion_data::detach(object)
            .filter(|saved| SchemaSummary::of(&self.kind).matches_types(saved));
        self.apply_differences(Direction::ToCurrent, object, context)?;
        // Send the saved copy on a round trip. Wherever the result differs from `object`, the client has made an edit.
        let unedited: Option<Value> = saved.clone().and_then(|mut copy| {
            copy["metadata"] = object["metadata"].clone();
            self.apply_differences(Direction::ToOld, &mut copy, context).ok()?;
            self.apply_differences(Direction::ToCurrent, &mut copy, context).ok()?;
            Some(copy)
        });
        if let Some((saved, unedited)) = saved.zip(unedited) {
            conversion_data::restore(object, &unedited, &saved);
        }
        Ok(())
    }

    fn apply_differences(
        &self,
        direction: Direction,
        object: &mut Value,
        context: &Context,
    ) -> Result<(), String> {
        difference::apply_all(self.differences, direction, object, context)?;
        object["apiVersion"] = match direction {
            Direction::ToOld => self.api_version().into(),
            Direction::ToCurrent => {
                SchemaSummary::of(&self.kind).drop_unset_fields(object);
                self.kind.api_version().into()
            }
        };
        Ok(())
    }
}
