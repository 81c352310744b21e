//! `capstan sandbox power-off` and `power-on`.

use anyhow::{Context, Result};
use capstan_api::Key;

use crate::{Host, Sandbox};

impl Sandbox {
    pub async fn power_off(&self, machine: &Key) -> Result<()> {
        self.host_of(machine)?.power_off().await
    }

    /// Returns without waiting for the boot. The LocalMachine's status shows its progress.
    pub fn power_on(&self, machine: &Key) -> Result<()> {
        self.host_of(machine)?.power_on(&std::env::current_exe()?)
    }

    fn host_of(&self, machine: &Key) -> Result<Host> {
        self.settings()?;
        let cluster_dirs =
            self.cluster_dirs().into_iter().filter(|cluster_dir| cluster_dir.is_in(&machine.namespace));
        let mut hosts = cluster_dirs.flat_map(|cluster_dir| cluster_dir.hosts());
        let host = hosts.find(|host| host.name() == machine.name && host.exists());
        host.with_context(|| format!("the sandbox has no host for a LocalMachine {machine}"))
    }
}
