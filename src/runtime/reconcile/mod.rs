//! The reconcile loop: observe through a [`View`], make a [`Plan`], and carry it out.

mod error;
mod events;
mod execute;
mod manager;
mod plan;
mod reconciler;
mod repair;
mod runner;
mod view;

pub use self::error::{Outcome, ReconcileError};
pub use self::manager::{Manager, termination};
pub use self::plan::{Event, Plan};
pub use self::reconciler::{ReconcileOptions, Reconciler};
pub use self::view::{DynamicObject, PartialList, View};
