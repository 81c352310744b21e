//! Kubernetes and etcd, installed once from conda-forge into the user's cache.

use std::env;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::progress::Progress;
use super::{files, user_dir};

pub(super) const KUBERNETES_VERSION: &str = "1.34.3";
/// The newest on conda-forge.
const ETCD_VERSION: &str = "3.4.16";

const OVERRIDE: &str = "CAPSTAN_SANDBOX_BIN_DIR";
const NEEDED: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubeadm", "kubectl"];

/// The folder that holds the programs.
pub(super) async fn find_or_install(progress: &mut Progress) -> Result<PathBuf> {
    let dir = match env::var_os(OVERRIDE).filter(|dir| !dir.is_empty()) {
        Some(dir) => path::absolute(dir)?,
        None => install(&user_dir("XDG_CACHE_HOME", ".cache")?, progress).await?,
    };
    for program in NEEDED {
        ensure!(dir.join(program).is_file(), "there is no {program} in {}", dir.display());
    }
    Ok(dir)
}

async fn install(cache: &Path, progress: &mut Progress) -> Result<PathBuf> {
    let prefix = cache.join(format!("kubernetes-{KUBERNETES_VERSION}-etcd-{ETCD_VERSION}"));
    let complete = prefix.join("complete");
    if complete.exists() {
        return Ok(prefix.join("bin"));
    }
    let installer = ["micromamba", "conda"].into_iter().find_map(on_path).context(
        "the sandbox needs micromamba or conda to install Kubernetes: get one from \
         https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html",
    )?;
    progress.step(format!("Installing Kubernetes {KUBERNETES_VERSION} and etcd in {}", cache.display()));
    files::create_dir(cache)?;
    let lock = files::lock(cache).await?;
    if !complete.exists() {
        files::remove(&prefix)?;
        let output = Command::new(&installer)
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge", "--prefix"])
            .arg(&prefix)
            .args(["server", "client"].map(|part| format!("kubernetes-{part}=={KUBERNETES_VERSION}")))
            .arg(format!("etcd=={ETCD_VERSION}"))
            // An installer that outlives us keeps the lock.
            .stdin(lock.try_clone()?)
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {}", installer.display()))?
            .wait_with_output()
            .await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} failed: {}", installer.display(), complaint.trim());
        files::write(&complete, "")?;
    }
    Ok(prefix.join("bin"))
}

fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}
