//! The machinery that every controller shares: the cache, the writer and the reconcile loop.
//!
//! A [`Controller`] reads through a [`View`] and returns a [`Plan`] of [`Write`]s. Start with those four.

mod applied;
mod backoff;
mod cache;
mod callee;
mod conflict;
mod controller;
mod digests;
mod dry_run;
mod election;
mod entry;
mod events;
mod evictions;
mod fields;
mod filtered;
mod lease;
mod lines;
mod manager;
mod owner;
mod pass;
mod plan;
mod queue;
mod rate;
mod remote;
mod server;
mod store;
mod supposition;
mod tenure;
mod turns;
mod view;
mod wake;
mod watch;
mod worker;
mod write;
pub mod writer;

pub use applied::Declared;
pub use backoff::{Backoff, parse_duration};
pub use cache::Cache;
pub use callee::{Callee, may_write};
pub use conflict::FieldConflict;
pub use controller::{Controller, Pacing};
pub use dry_run::dry_run;
pub use election::{Election, Terms};
pub use entry::Index;
pub use evictions::Attempt;
pub use filtered::Filter;
pub use manager::{Manager, termination};
pub use owner::Owner;
pub use plan::{Event, Hold, Outcome, Plan, WaitingFor};
pub use rate::{Rate, parse_qps};
pub use remote::{Credentials, Remote};
pub use server::{ApiError, Forwarding, Review, Server};
pub use view::View;
pub use wake::Readers;
pub use write::{Verb, Write, intent};
