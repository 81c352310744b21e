//! A child process that is killed when it is dropped, or when the tests end in any other way.

use std::process::{Child, Command, ExitStatus, Stdio};

use super::watchdog::Watchdog;
use super::{eventually, signal};

pub struct Process {
    child: Child,
    watchdog: Option<Watchdog>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::null()).spawn().unwrap();
        let watchdog = Watchdog::new(&format!("kill -s KILL {} 2>/dev/null", child.id()), &[]);
        Self { child, watchdog: Some(watchdog) }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "the process has exited");
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Sends SIGTERM, and waits for the exit.
    pub fn terminate(&mut self) -> ExitStatus {
        signal("TERM", self.id().into());
        self.wait_for_exit()
    }

    /// For a program that has time limits of its own.
    pub fn wait_without_limit(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().unwrap().ok_or_else(|| "the process to exit".to_owned()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.watchdog.take().unwrap().dismiss();
        self.child.wait().unwrap();
    }
}

/// A figure of any process's memory, by its name in `/proc`, such as `VmRSS`.
pub fn kibibytes(process: impl Into<u64>, name: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.into())).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.expect("the process has exited").trim().trim_end_matches(" kB").parse().unwrap()
}
