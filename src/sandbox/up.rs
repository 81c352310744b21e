//! `capstan sandbox up`: starts whatever is not running. If that fails, it stops the processes that it started.

use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use kube::Config;
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{Client, cluster_of};
use crate::management::Management;
use crate::process::Process;
use crate::progress::Progress;
use crate::{KUBECONFIG, MANAGER, PROVIDER, Sandbox, Settings, binaries, example, files, install};

/// How much of the sandbox to start. Each includes the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum UpTo {
    ManagementCluster,
    Controllers,
    Example,
}

impl Sandbox {
    pub async fn up(&self, up_to: UpTo) -> Result<()> {
        let mut interrupted = Box::pin(interruption()?);
        let mut progress = Progress::default();
        let prepare = async {
            let bin_dir = binaries::find_or_install(&mut progress).await?;
            files::create_dir(&self.dir)?;
            Ok((files::lock(&self.dir).await?, self.initialize(bin_dir)?))
        };
        let (_lock, settings) = unless_interrupted(&mut interrupted, prepare).await?;

        let running_before = self.running();
        // After this computer restarts, the provider boots every host. Otherwise one that is off stays off.
        let mut kept_off = self.hosts();
        kept_off.retain(|host| host.is_off() && !running_before.is_empty());
        // The provider boots only hosts that have never run, so make the others look like that.
        let allow_reboot = || {
            let mut to_reboot = self.hosts().into_iter().filter(|host| !kept_off.contains(host));
            to_reboot.try_for_each(|host| host.agent().forget())
        };
        allow_reboot()?;
        let result = unless_interrupted(&mut interrupted, self.start(&settings, up_to, &mut progress)).await;
        if result.is_ok() {
            progress.finish();
        } else {
            Process::stop_all(|| {
                self.running().into_iter().filter(|new| !running_before.contains(new)).collect()
            })
            .await?;
            allow_reboot()?;
        }
        result
    }

    async fn start(&self, settings: &Settings, up_to: UpTo, progress: &mut Progress) -> Result<()> {
        progress.step("Starting the management cluster");
        // The CRDs serve the old API versions only if there is a manager to convert them.
        let has_manager = up_to >= UpTo::Controllers || self.kubeconfig_of(MANAGER).exists();
        let crds = if has_manager { install::crds(settings.webhooks) } else { capstan_api::current_crds() };
        let client = Management { sandbox: self, settings }.start(crds).await?;
        install::protect_from_deletion(&client).await?;
        if up_to >= UpTo::Controllers {
            progress.step("Starting the manager and the Local provider");
            self.start_manager(settings, &client).await?;
            let provider =
                ["sandbox".to_owned(), PROVIDER.to_owned(), format!("--dir={}", self.dir.display())];
            self.serve_capstan(PROVIDER, &provider, settings.provider_health).await?;
        }
        if up_to >= UpTo::Example {
            progress.step("Creating the cluster demo");
            example::create(&client).await?;
            example::wait(self, &client, progress).await?;
        }
        Ok(())
    }

    async fn start_manager(&self, settings: &Settings, client: &Client) -> Result<()> {
        let kubeconfig = self.kubeconfig_of(MANAGER);
        let server = cluster_of(&self.dir.join(KUBECONFIG))?;
        files::write_json(&kubeconfig, &install::authorize_manager(client, server).await?)?;
        install::register_webhooks(client, settings.webhooks).await?;
        let arguments = [
            "run".to_owned(),
            format!("--kubeconfig={}", kubeconfig.display()),
            "--logging-format=json".to_owned(),
            format!("--health-addr={}", settings.health),
            format!("--diagnostics-address={}", settings.metrics),
            "--insecure-diagnostics".to_owned(),
            format!("--webhook-host={}", settings.webhooks.ip()),
            format!("--webhook-port={}", settings.webhooks.port()),
        ];
        self.serve_capstan(MANAGER, &arguments, settings.health).await?;
        install::wait_for_webhooks(client).await
    }

    async fn serve_capstan(&self, name: &str, arguments: &[String], health: SocketAddr) -> Result<()> {
        let health = Client::new(Config::new(format!("http://{health}").parse()?))?;
        self.process(name).serve(&std::env::current_exe()?, arguments, async || health.ready().await).await
    }
}

async fn unless_interrupted<T>(
    interrupted: impl Future<Output = ()>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        () = interrupted => Err(anyhow!("interrupted")),
        result = work => result,
    }
}

/// A future that completes at the first signal to stop. From this call on, those signals no longer end the process.
fn interruption() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
