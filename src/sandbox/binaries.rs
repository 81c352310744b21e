//! Finds the Kubernetes and etcd programs, and installs them once from conda-forge into the user's cache.

use std::env;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::progress::Progress;
use crate::{files, user_dir};

/// The Kubernetes version of the management cluster, and of a Machine that names no version.
pub(super) const KUBERNETES_VERSION: &str = "1.34.3";
/// An older version, for trying upgrades. It is installed when a control-plane host first needs it.
const PREVIOUS_VERSION: &str = "1.33.4";
/// The newest etcd on conda-forge.
const ETCD_VERSION: &str = "3.4.16";

const BIN_DIR_VARIABLE: &str = "CAPSTAN_SANDBOX_BIN_DIR";
const REQUIRED_PROGRAMS: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubeadm", "kubectl"];

/// Returns the folder with the programs, installing them first if necessary.
pub(super) async fn find_or_install(progress: &mut Progress) -> Result<PathBuf> {
    let dir = match env::var_os(BIN_DIR_VARIABLE).filter(|dir| !dir.is_empty()) {
        Some(dir) => path::absolute(dir)?,
        None => {
            let packages = [
                format!("kubernetes-server=={KUBERNETES_VERSION}"),
                format!("kubernetes-client=={KUBERNETES_VERSION}"),
                format!("etcd=={ETCD_VERSION}"),
            ];
            let announce = |cache: &Path| {
                progress.step(format!(
                    "Installing Kubernetes {KUBERNETES_VERSION} and etcd in {}",
                    cache.display()
                ));
                Ok(())
            };
            install(&format!("kubernetes-{KUBERNETES_VERSION}-etcd-{ETCD_VERSION}"), &packages, announce)
                .await?
        }
    };
    for program in REQUIRED_PROGRAMS {
        ensure!(dir.join(program).is_file(), "there is no {program} in {}", dir.display());
    }
    Ok(dir)
}

/// Refuses a Machine's version unless the sandbox has programs for it.
pub(super) fn ensure_available(version: &str) -> Result<()> {
    ensure!(
        matches!(version.strip_prefix('v'), Some(PREVIOUS_VERSION | KUBERNETES_VERSION)),
        "The sandbox has no Kubernetes {version}, only v{PREVIOUS_VERSION} and v{KUBERNETES_VERSION}"
    );
    Ok(())
}

/// The folder with kubeadm and the Kubernetes servers of a Machine's version. `bin_dir` is the sandbox's own.
pub(super) async fn of_version(
    version: &str,
    bin_dir: &Path,
    announce: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    ensure_available(version)?;
    match version.trim_start_matches('v') {
        KUBERNETES_VERSION => Ok(bin_dir.to_owned()),
        other => {
            install(&format!("kubernetes-{other}"), &[format!("kubernetes-server=={other}")], announce).await
        }
    }
}

/// Installs the packages into the cache unless they are there, and returns their `bin` folder. `announce` is called
/// with the cache's path before an installation starts.
async fn install(
    name: &str,
    packages: &[String],
    announce: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let cache = user_dir("XDG_CACHE_HOME", ".cache")?;
    let prefix = cache.join(name);
    let complete = prefix.join("complete");
    if complete.exists() {
        return Ok(prefix.join("bin"));
    }
    let installer = ["micromamba", "conda"].into_iter().find_map(on_path).context(
        "the sandbox needs micromamba or conda to install Kubernetes: get one from \
         https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html",
    )?;
    announce(&cache)?;
    files::create_dir(&cache)?;
    let lock = files::lock(&cache).await?;
    if !complete.exists() {
        files::remove(&prefix)?;
        let output = Command::new(&installer)
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge", "--prefix"])
            .arg(&prefix)
            .args(packages)
            // The installer inherits the lock as its standard input, so the cache stays locked even if this process is
            // killed.
            .stdin(lock.try_clone()?)
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {}", installer.display()))?
            .wait_with_output()
            .await?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} failed: {}", installer.display(), stderr.trim());
        files::write(&complete, "")?;
    }
    Ok(prefix.join("bin"))
}

fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}
