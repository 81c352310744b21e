//! Cleans up after a test process, however it ends.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// A shell that runs a script once this process has gone, which it learns from its standard input closing.
pub struct Watchdog(Child);

impl Watchdog {
    pub fn new(script: &str, arguments: &[&OsStr]) -> Self {
        let shell = Command::new("sh")
            .args(["-c", &format!("read -r dismissed || {{ {script}; }}"), "watchdog"])
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            // Out of the reach of Ctrl-C.
            .process_group(0)
            .spawn();
        Self(shell.unwrap())
    }

    pub fn dismiss(mut self) {
        writeln!(self.0.stdin.as_ref().unwrap()).unwrap();
        self.0.wait().unwrap();
    }
}
