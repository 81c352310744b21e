//! Defaults and validates objects on their way into the API server. It does no I/O.
//!
//! `rules/` has the rules of each kind. The other files are the machinery that the rules share and that runs them.
//! Throughout, `stored` is the request's `oldObject`, which is unset on creation.
//!
//! Rules read raw JSON instead of the types in `capstan_api`, for two reasons. A mutating webhook sees an object before
//! its schema is checked. And a stored object that does not decode must still be able to lose its finalizers.
//!
//! Some rules depend on other objects. The caller asks [`objects_to_read`] which ones, reads them, and passes them to
//! [`review()`] as [`RelatedObjects`].

mod defaults;
mod field;
mod findings;
mod hook;
mod metadata;
mod related;
mod review;
mod rules;
mod schema;
#[cfg(test)]
mod tests;

pub use self::hook::Hook;
pub use self::related::{ClassLookup, ClusterOfClass, ObjectsToRead, RelatedObjects, class_key};
pub use self::review::{objects_to_read, review};
pub use self::rules::HOOKS;
