//! Work that a test repeats in the background.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Runs a step after each period. Dropping it waits until the step and all that it owns are gone, such as a listening socket.
pub struct Periodic {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Periodic {
    pub fn start(period: Duration, mut step: impl FnMut() + Send + 'static) -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                step();
            }
        });
        Self { stop, thread: Some(thread) }
    }

    pub fn has_panicked(&self) -> bool {
        self.thread.as_ref().unwrap().is_finished()
    }
}

impl Drop for Periodic {
    fn drop(&mut self) {
        // Only a thread that has panicked cannot receive it, and joining reports that.
        _ = self.stop.send(());
        let ended = self.thread.take().unwrap().join();
        assert!(ended.is_ok() || thread::panicking(), "a background step has failed");
    }
}
