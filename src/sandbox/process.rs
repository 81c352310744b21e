//! Starts, finds and stops processes that outlive the command that started them.
//!
//! Each process has a locked PID file as its standard input. The kernel releases the lock when the process ends,
//! however it ends. An ID is trusted only while its file is locked, so a reused ID is never signalled.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use crate::files;

pub(super) const POLL: Duration = Duration::from_millis(100);

/// How long a server may take to answer, on a computer that is busy with other things.
const START_LIMIT: Duration = Duration::from_mins(3);
const STOP_LIMIT: Duration = Duration::from_secs(30);

/// The files `NAME.pid` and `NAME.log` in some folder, and the process that they may belong to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Process {
    pid_file: PathBuf,
}

impl Process {
    pub fn new(dir: &Path, name: &str) -> Self {
        Self { pid_file: dir.join(format!("{name}.pid")) }
    }

    pub fn name(&self) -> String {
        self.pid_file.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn log(&self) -> PathBuf {
        self.pid_file.with_extension("log")
    }

    pub fn is_running(&self) -> bool {
        File::open(&self.pid_file)
            .is_ok_and(|pid_file| matches!(pid_file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn id(&self) -> Option<i32> {
        let id = fs::read_to_string(&self.pid_file).ok()?.trim().parse().ok()?;
        self.is_running().then_some(id)
    }

    /// Whether it was started and has ended, as opposed to never having run.
    pub fn has_ended(&self) -> bool {
        fs::metadata(&self.pid_file).is_ok_and(|pid_file| pid_file.len() > 0) && !self.is_running()
    }

    /// Removes the PID file of a process that has ended, so that it counts as never started.
    pub fn forget(&self) -> Result<()> {
        if self.has_ended() { files::remove(&self.pid_file) } else { Ok(()) }
    }

    /// Starts the process unless it is running.
    pub fn start(&self, program: &Path, arguments: &[impl AsRef<OsStr>]) -> Result<()> {
        let spawn = || {
            let pid_file = File::options().write(true).create(true).truncate(false).open(&self.pid_file)?;
            // `is_running` takes a shared lock for an instant, so a failed attempt to lock does not prove that the
            // process runs.
            while let Err(lock_error) = pid_file.try_lock() {
                match lock_error {
                    TryLockError::Error(error) => return Err(error),
                    TryLockError::WouldBlock if self.is_running() => return Ok(()),
                    TryLockError::WouldBlock => std::thread::yield_now(),
                }
            }
            pid_file.set_len(0)?;
            let log = File::options().create(true).append(true).open(self.log())?;
            // The child writes its own ID, so the ID is recorded even if this process is killed right after the spawn.
            Command::new("/bin/sh")
                .args(["-c", r#"echo $$ >&0 && exec "$0" "$@""#])
                .arg(program)
                .args(arguments)
                .current_dir("/")
                // The sandbox's processes dial only loopback addresses, which a proxy cannot reach.
                .env_remove("HTTPS_PROXY")
                .env_remove("https_proxy")
                .stdin(pid_file)
                .stdout(log.try_clone()?)
                .stderr(log)
                .process_group(0)
                .spawn()
                .map(drop)
        };
        spawn().with_context(|| format!("cannot start {}", self.name()))
    }

    /// Starts the process unless it is running, and waits until `probe` succeeds.
    pub async fn serve(
        &self,
        program: &Path,
        arguments: &[impl AsRef<OsStr>],
        probe: impl AsyncFn() -> Result<()>,
    ) -> Result<()> {
        let deadline = Instant::now() + START_LIMIT;
        let mut started = false;
        loop {
            // This is checked in every round, because a process that was just killed can still look alive in the first.
            if !self.is_running() {
                if started {
                    return Err(self.failure());
                }
                self.start(program, arguments)?;
                started = true;
            }
            match probe().await {
                Ok(()) => return Ok(()),
                Err(error) if Instant::now() > deadline => {
                    bail!("{} is not ready: {error:#}. Its log is {}", self.name(), self.log().display())
                }
                Err(_) => sleep(POLL).await,
            }
        }
    }

    /// The error for a process that has stopped unexpectedly. It quotes the last line of the log.
    pub fn failure(&self) -> anyhow::Error {
        let log = fs::read(self.log()).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let last = log.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("no output");
        anyhow!("{} stopped ({last}). Its log is {}", self.name(), self.log().display())
    }

    /// The running processes whose PID files are in or under `dir`.
    pub fn running_under(dir: &Path) -> Vec<Self> {
        let mut found = Vec::new();
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let process = Self { pid_file: entry.path() };
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                found.extend(Self::running_under(&entry.path()));
            } else if process.pid_file.extension() == Some(OsStr::new("pid")) && process.is_running() {
                found.push(process);
            }
        }
        found
    }

    /// Kills processes and their children until `running` returns none, since a dying process may just have started
    /// another. This uses SIGKILL: all of them are built to survive a power cut, and a graceful shutdown of an API
    /// server can take a minute.
    pub async fn stop_all(running: impl Fn() -> Vec<Self>) -> Result<()> {
        let deadline = Instant::now() + STOP_LIMIT;
        loop {
            let left = running();
            let Some(first) = left.first() else { return Ok(()) };
            if Instant::now() > deadline {
                bail!("cannot stop the process recorded in {}", first.pid_file.display());
            }
            for group in left.iter().filter_map(|process| Pid::from_raw(process.id().filter(|&id| id > 1)?)) {
                // It may have ended by itself. Any other failure shows on the next round.
                kill_process_group(group, Signal::KILL).ok();
            }
            sleep(POLL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_process_is_started_once_and_stopped_with_those_under_it() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("inner")).unwrap();
        let processes = [Process::new(dir.path(), "a"), Process::new(&dir.path().join("inner"), "b")];
        for process in &processes {
            assert!(!process.has_ended());
            let recorded = async || process.id().map(drop).context("no ID yet");
            process.serve(Path::new("sleep"), &["600"], recorded).await.unwrap();
            let id = process.id();
            process.start(Path::new("sleep"), &["600"]).unwrap();
            assert_eq!(process.id(), id);
        }
        assert_eq!(Process::running_under(dir.path()).len(), 2);
        Process::stop_all(|| Process::running_under(dir.path())).await.unwrap();
        assert!(processes.iter().all(|process| process.id().is_none() && process.has_ended()));
        processes[0].forget().unwrap();
        assert!(!processes[0].has_ended());
    }

    #[tokio::test]
    async fn a_reused_id_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let mut unrelated =
            Command::new("sleep").arg("600").process_group(0).kill_on_drop(true).spawn().unwrap();
        fs::write(dir.path().join("etcd.pid"), unrelated.id().unwrap().to_string()).unwrap();
        assert_eq!(Process::new(dir.path(), "etcd").id(), None);
        Process::stop_all(|| Process::running_under(dir.path())).await.unwrap();
        assert!(unrelated.try_wait().unwrap().is_none());
    }

    #[tokio::test]
    async fn a_server_that_stops_is_reported_with_its_last_words() {
        let dir = tempfile::tempdir().unwrap();
        let process = Process::new(dir.path(), "etcd");
        let arguments = ["-c", "echo starting; echo disk full >&2"];
        let error = process.serve(Path::new("sh"), &arguments, async || bail!("refused")).await.unwrap_err();
        assert!(error.to_string().starts_with("etcd stopped (disk full). Its log is /"), "{error}");
    }
}
