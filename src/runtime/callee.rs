//! Writes to something that is not an API server, such as etcd.

use futures::future::BoxFuture;
use serde_json::Value;

use super::plan::{Hold, WaitingFor};
use super::tenure::Tenure;

/// Carries out a pass's [`super::Write::call`]s. A pass names it with [`super::View::calls_go_to`].
pub trait Callee: Send + Sync {
    /// When this returns, later passes see its effect. It must call [`may_write`] just before it changes anything.
    fn call<'a>(&'a self, action: &'static str, body: &'a Value) -> BoxFuture<'a, Result<(), Hold>>;
}

pub fn may_write() -> Result<(), Hold> {
    match Tenure::forbids_writes() {
        true => Err(Hold::new(WaitingFor::FreshCache, "this manager no longer leads")),
        false => Ok(()),
    }
}
