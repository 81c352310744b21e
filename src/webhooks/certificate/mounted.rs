//! Serves a certificate from files that something else renews.
//!
//! The files are polled and their contents compared. That also works when the kubelet swaps the symbolic links of a
//! mounted Secret.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use capstan_api::pki::KeyPair;
use capstan_serving::ServerCertificate;

use super::start_serving;

pub(crate) struct MountedCertificate {
    certificate: PathBuf,
    key: PathBuf,
    identity: Arc<ServerCertificate>,
    served: Option<KeyPair>,
}

impl MountedCertificate {
    pub async fn load(
        certificate: PathBuf,
        key: PathBuf,
        identity: Arc<ServerCertificate>,
    ) -> anyhow::Result<Self> {
        let mut mounted = Self { certificate, key, identity, served: None };
        mounted.reload().await?;
        Ok(mounted)
    }

    pub async fn run(mut self, poll: Duration) {
        let mut last_error = None;
        loop {
            tokio::time::sleep(poll).await;
            let error = self.reload().await.err().map(|error| format!("{error:#}"));
            if error.is_some() && error != last_error {
                tracing::warn!(error, "keeping the last webhook certificate");
            }
            last_error = error;
        }
    }

    async fn reload(&mut self) -> anyhow::Result<()> {
        let pair = KeyPair::from_pem(&read(&self.certificate).await?, &read(&self.key).await?);
        if self.served.as_ref() != Some(&pair) {
            start_serving(&self.identity, &pair).with_context(|| {
                format!("loading {} and {}", self.certificate.display(), self.key.display())
            })?;
            self.served = Some(pair);
        }
        Ok(())
    }
}

async fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    tokio::fs::read(path).await.with_context(|| format!("reading {}", path.display()))
}
