//! Ends the process when an essential task panics.
//!
//! Tokio would only end the task. The manager would then keep its Leases and pass its health check, while part of its
//! work was not being done. All state is in the API server, so a restart loses nothing.

use std::panic::AssertUnwindSafe;

use futures::FutureExt;

/// Wrap every long-lived task in this before it is spawned. `name` is for the log.
pub fn critical<F: Future>(name: &'static str, task: F) -> impl Future<Output = F::Output> {
    AssertUnwindSafe(task).catch_unwind().map(move |result| match result {
        Ok(output) => output,
        Err(_) => {
            tracing::error!(task = name, "exiting, because a task has panicked");
            std::process::exit(1)
        }
    })
}
