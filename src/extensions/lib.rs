//! Calls Runtime Extensions.
//!
//! Every call runs in a background task, so a slow extension takes no worker and cannot make a reconcile time out. The
//! reconcile reads the call's latest result, and is triggered when there is a new one. There are two sorts of hook:
//!
//! - A hook that changes nothing, such as GeneratePatches, is asked while a controller observes: see [`Extensions::ask`].
//! - A hook that may have effects, such as BeforeClusterUpgrade, is called only as an action in a plan: see
//!   [`HookCalls`]. So `capstan plan` never calls one.

mod calls;
mod discovery;
mod endpoint;
mod handlers;
mod query;
mod request;
mod tunnel;

use std::path::PathBuf;
use std::sync::Arc;

use capstan_runtime::ApiClient;

pub use self::calls::{HookCall, HookCalls, HookOutcome, HookState};
use self::endpoint::Endpoints;
pub use self::handlers::Handler;
pub use self::query::{Answered, QueryError};

#[derive(Clone, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The client certificate to present to Runtime Extensions. It is read again when it changes.
    #[arg(long, value_name = "FILE", requires = "runtime_extension_client_key_file")]
    runtime_extension_client_cert_file: Option<PathBuf>,
    /// The key of that certificate.
    #[arg(long, value_name = "FILE", requires = "runtime_extension_client_cert_file")]
    runtime_extension_client_key_file: Option<PathBuf>,
}

/// Cluster API's feature gates RuntimeSDK and InPlaceUpdates.
#[derive(Clone, Copy)]
pub struct Gates {
    pub runtime_sdk: bool,
    pub in_place_updates: bool,
}

impl Default for Gates {
    fn default() -> Self {
        Self { runtime_sdk: true, in_place_updates: true }
    }
}

/// Clones share their connections and limits.
#[derive(Clone, Default)]
pub struct Extensions {
    gates: Gates,
    endpoints: Arc<Endpoints>,
    /// True for a command, which has no later reconcile and so must wait for each reply.
    waits_for_replies: bool,
}

impl Extensions {
    pub fn for_manager(options: &Options, gates: Gates) -> Self {
        Self { gates, endpoints: Arc::new(Endpoints::new(options.clone(), None)), waits_for_replies: false }
    }

    /// A command usually runs outside the management cluster, so it reaches a Service by a port-forward through
    /// `client`.
    pub fn for_command(options: &Options, client: &ApiClient) -> Self {
        let endpoints = Arc::new(Endpoints::new(options.clone(), Some(client.clone())));
        Self { gates: Gates::default(), endpoints, waits_for_replies: true }
    }
}
