//! Finds the commit that `capstan --version` prints.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-env-changed=CAPSTAN_COMMIT");
    // An image's build has no repository, so it is given the commit.
    let given = env::var("CAPSTAN_COMMIT").ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(of_package).or_else(of_checkout).unwrap_or_else(|| "unknown".to_owned());
    println!("cargo::rustc-env=CAPSTAN_COMMIT={}", commit.get(..12).unwrap_or(&commit));
}

/// `cargo package` records the commit in this file.
fn of_package() -> Option<String> {
    let text = fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(text.split_once("\"sha1\"")?.1.split('"').nth(1)?.to_owned())
}

fn of_checkout() -> Option<String> {
    // Otherwise git could find the repository of some folder above.
    Path::new(".git").exists().then_some(())?;
    // Every change of HEAD is appended to its log.
    let log = git(&["rev-parse", "--git-path", "logs/HEAD"])?;
    if Path::new(&log).exists() {
        println!("cargo::rerun-if-changed={log}");
    }
    git(&["rev-parse", "HEAD"])
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|it| it.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}
