//! `capstan sandbox power-off` and `power-on`.

use anyhow::{Context, Result};
use capstan_api::Key;

use crate::{Host, Sandbox};

impl Sandbox {
    pub async fn power_off(&self, machine: &Key) -> Result<()> {
        self.host_of(machine)?.power_off().await
    }

    /// Returns at once. The LocalMachine tells how the boot goes.
    pub fn power_on(&self, machine: &Key) -> Result<()> {
        self.host_of(machine)?.power_on(&std::env::current_exe()?)
    }

    fn host_of(&self, machine: &Key) -> Result<Host> {
        self.settings()?;
        let sites = self.sites().into_iter().filter(|site| site.is_in(&machine.namespace));
        let mut hosts = sites.flat_map(|site| site.hosts());
        let host = hosts.find(|host| host.name() == machine.name && host.exists());
        host.with_context(|| format!("the sandbox has no host for a LocalMachine {machine}"))
    }
}
