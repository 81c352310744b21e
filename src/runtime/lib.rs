//! The machinery that every controller shares. It knows none of Cluster API's kinds.
//!
//! A [`Reconciler`] reads through a [`View`] and returns a [`Plan`] of [`Write`]s, which a [`Manager`] carries out.
//! Start with those. From the bottom up, the modules are:
//!
//! | Module | Job |
//! |---|---|
//! | `telemetry` | Logs, metrics and health endpoints. |
//! | `permits` | Decides which waiting object is reconciled next. |
//! | `client` | Requests to one API server. |
//! | `fields` | `managedFields`, and whether an apply would change anything. |
//! | `conflict` | Backs off from fields that another writer keeps reverting. |
//! | `cache` | Watches, and the objects that they deliver. |
//! | `write` | Writes as data, and the code that sends them. |
//! | `reconcile` | Runs reconcilers on kube's `applier`, and carries out their plans. |
//! | `leader` | Leader election. |
//! | `shard` | Claims the namespaces of one shard of a fleet. |

mod background;
mod backoff;
mod cache;
mod client;
mod conflict;
mod fence;
mod fields;
mod leader;
mod memos;
mod permits;
mod reconcile;
mod shard;
mod subscriptions;
pub mod telemetry;
mod wait;
mod write;

pub use self::background::{Background, Progress};
pub use self::backoff::{Backoff, parse_duration};
pub use self::cache::{Cache, EvictionAttempt};
pub use self::client::{
    ApiClient, ApiError, Credentials, Filter, Forwarding, HttpsClient, JSON, METADATA_LIST, MetadataOnly,
    Pages, Rate, Review, ServedKind, WorkloadTransport, config as client_config, dry_run, list_request,
    parse_qps,
};
pub use self::conflict::FieldConflict;
pub use self::fence::LeaseFence;
pub use self::fields::Declared;
pub use self::leader::{LeaderElection, LeaseTiming};
pub use self::reconcile::{
    DynamicObject, Event, Manager, Outcome, PartialList, Plan, ReconcileError, ReconcileOptions, Reconciler,
    View, termination,
};
pub use self::shard::{Claimant, Shard};
pub use self::subscriptions::Subscribers;
pub use self::wait::{Wait, WaitingFor};
pub use self::write::{
    Action, ActionResult, AnyAction, Executor, Precondition, Reason, Verb, Write, intent, managed_fields,
    writer,
};
