//! Cluster API's older API versions.
//!
//! No Rust type describes one. `kinds/` lists the steps that lead from today's shape to the old one. Taken forwards
//! they convert an object down, taken backwards they convert it up, and taken on today's schema they give the old one.

mod definition;
mod form;
mod kinds;
mod outline;
mod stash;
mod step;
#[cfg(test)]
mod tests;
mod text;
mod tree;

use capstan_limits::weight;
use serde_json::Value;

pub(super) use self::definition::with_old_versions;
use self::kinds::OLD_VERSIONS;
use self::outline::Outline;
use self::step::{Context, Direction, Step};
pub use self::text::convert_json;
use crate::Kind;

/// Where the API server sends objects to be converted.
pub const PATH: &str = "/convert";

/// Given the group and name of a provider's kind, the API version that an old reference to it names.
pub type ProviderVersions<'a> = &'a dyn Fn(&str, &str) -> String;

struct OldVersion {
    kind: Kind,
    name: &'static str,
    steps: &'static [Step],
    /// Whether an object carries what this version has no place for, in the annotation `conversion-data`.
    has_stash: bool,
    /// The name, type and path of each. A name that starts with `+` is for `-o wide`.
    columns: &'static [[&'static str; 3]],
}

/// The kinds that have an old version.
pub fn kinds() -> Vec<Kind> {
    let mut kinds: Vec<Kind> = OLD_VERSIONS.iter().map(|old| old.kind.clone()).collect();
    kinds.dedup();
    kinds
}

/// Leaves out the empty lists and objects that the old versions accept and the current one refuses. No stored object has
/// any, so this changes none. It does nothing to an old version, or to a provider's kind.
pub fn drop_refused_empties(kind: &Kind, object: &mut Value) {
    Outline::of(kind).drop_refused_empties(object);
}

/// Takes any part of an object, as the API server may send one with no spec.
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
        old.raise(&mut object, &context)?;
    }
    if let Some(old) = to {
        old.lower(&mut object, &context)?;
    }
    Ok(object)
}

impl OldVersion {
    /// `None` for the current version.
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

    fn lower(&self, object: &mut Value, context: &Context) -> Result<(), String> {
        let has_stash = self.has_stash && weight::of_value(object) <= weight::MAX_OBJECT_BYTES;
        let current: Option<Value> = has_stash.then(|| stash::content(object));
        self.take_steps(Direction::Down, object, context)?;
        if let Some(current) = current {
            stash::attach(current, object);
        }
        Ok(())
    }

    fn raise(&self, object: &mut Value, context: &Context) -> Result<(), String> {
        let stashed = stash::detach(object).filter(|stashed| Outline::of(&self.kind).has_types_of(stashed));
        self.take_steps(Direction::Up, object, context)?;
        // What the object would become if its reader had changed nothing.
        let unedited: Option<Value> = stashed.clone().and_then(|mut copy| {
            copy["metadata"] = object["metadata"].clone();
            self.take_steps(Direction::Down, &mut copy, context).ok()?;
            self.take_steps(Direction::Up, &mut copy, context).ok()?;
            Some(copy)
        });
        if let Some((stashed, unedited)) = stashed.zip(unedited) {
            stash::restore(object, &unedited, &stashed);
        }
        Ok(())
    }

    fn take_steps(&self, direction: Direction, object: &mut Value, context: &Context) -> Result<(), String> {
        step::take(self.steps, direction, object, context)?;
        object["apiVersion"] = match direction {
            Direction::Down => self.api_version().into(),
            Direction::Up => {
                Outline::of(&self.kind).tidy(object);
                self.kind.api_version().into()
            }
        };
        Ok(())
    }
}
