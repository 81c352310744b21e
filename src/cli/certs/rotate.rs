//! `capstan certs rotate`: creates or edits the Cluster's CertificateRotation. The manager does the work.

use anyhow::{Result, bail, ensure};
use capstan_api::fleet::{
    CertificateRotation, CertificateRotationSpec, LastStage, NewSecretNames, RotationStage,
};
use capstan_api::{Cluster, ObjectMeta, Resource};
use capstan_runtime::{ApiClient, Write};

use crate::cli::confirm::Confirmation;
use crate::cli::target::{self, ClusterArgs};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    target: ClusterArgs,
    /// Stop after this stage. Run the command again to go on.
    #[arg(long, value_enum, default_value = "drop", value_name = "STAGE")]
    until: Until,
    /// Go back to the old CAs and key. This is possible until the stage Drop begins.
    #[arg(long, conflicts_with_all = ["until", "ca_secret", "etcd_secret", "proxy_secret", "sa_secret"])]
    revert: bool,
    /// A Secret with tls.crt and tls.key, to be the cluster's new CA [default: a generated one].
    #[arg(long, value_name = "NAME")]
    ca_secret: Option<String>,
    /// The same, for etcd's CA.
    #[arg(long, value_name = "NAME")]
    etcd_secret: Option<String>,
    /// The same, for the front proxy's CA.
    #[arg(long, value_name = "NAME")]
    proxy_secret: Option<String>,
    /// The same, for the ServiceAccount key.
    #[arg(long, value_name = "NAME")]
    sa_secret: Option<String>,
    #[command(flatten)]
    confirmation: Confirmation,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Until {
    Trust,
    Sign,
    Drop,
}

const STAGES: [&str; 3] = [
    "Trust: every host accepts the new CAs and key too.",
    "Sign:  the new ones sign. A kubeconfig that has only the old CA stops working.",
    "Drop:  the old ones are refused, with every certificate and token from them. This cannot be taken back.",
];

impl Args {
    pub(super) async fn run(self) -> Result<()> {
        let (client, key) = self.target.locate().await?;
        let Some(cluster) = target::read::<Cluster>(&client, &key).await? else {
            return Err(target::no_such_cluster(&client, &key).await);
        };
        let live = target::read::<CertificateRotation>(&client, &key).await?;
        let unfinished = live.as_ref().filter(|it| !it.status.stage.is_some_and(RotationStage::is_final));
        if self.revert {
            ensure!(unfinished.is_some(), "Cluster {key} has no rotation to take back");
            target::edit(&client, &key, revert).await?;
            println!("The rotation is being taken back.");
        } else {
            let spec = self.spec();
            // A change that would be refused is not worth a question.
            unfinished.cloned().map(|mut live| change(&mut live, &spec)).transpose()?;
            println!("Each stage replaces every Machine of Cluster {key}, within its windows and budgets.");
            STAGES[..=self.until as usize].iter().for_each(|stage| println!("- {stage}"));
            self.confirmation.ask(&key.name).await?;
            match unfinished {
                Some(_) => target::edit(&client, &key, |live| change(live, &spec)).await?,
                None => create(&client, &cluster, live.as_ref(), spec).await?,
            }
        }
        println!("Follow it with: capstan certs status {} -n {}", key.name, key.namespace);
        Ok(())
    }

    fn spec(&self) -> CertificateRotationSpec {
        let until = match self.until {
            Until::Trust => LastStage::Trust,
            Until::Sign => LastStage::Sign,
            Until::Drop => LastStage::Drop,
        };
        let [ca, etcd, proxy, sa] =
            [&self.ca_secret, &self.etcd_secret, &self.proxy_secret, &self.sa_secret].map(Clone::clone);
        CertificateRotationSpec {
            until,
            revert: false,
            new_secret_names: NewSecretNames { ca, etcd, proxy, sa },
        }
    }
}

fn revert(live: &mut CertificateRotation) -> Result<()> {
    ensure!(
        live.status.stage != Some(RotationStage::Drop),
        "the stage Drop has begun, so the rotation cannot be taken back"
    );
    live.spec.revert = true;
    Ok(())
}

fn change(live: &mut CertificateRotation, spec: &CertificateRotationSpec) -> Result<()> {
    if live.spec.revert && live.status.stage != Some(RotationStage::Drop) {
        bail!("a rotation is being taken back: wait until that has ended");
    }
    if ![&NewSecretNames::default(), &live.spec.new_secret_names].contains(&&spec.new_secret_names) {
        ensure!(
            live.status.stage.is_none(),
            "the rotation has its new keys already: take it back with --revert first"
        );
        live.spec.new_secret_names.clone_from(&spec.new_secret_names);
    }
    live.spec.until = spec.until;
    Ok(())
}

/// `finished` is the Cluster's previous rotation, which has the same name.
async fn create(
    client: &ApiClient,
    cluster: &Cluster,
    finished: Option<&CertificateRotation>,
    spec: CertificateRotationSpec,
) -> Result<()> {
    if let Some(delete) = finished.and_then(|it| Write::delete(&CertificateRotation::KIND, &it.metadata)) {
        target::send(client, &delete).await?;
    }
    let ObjectMeta { name, namespace, .. } = cluster.metadata.clone();
    let metadata = ObjectMeta { name, namespace, ..ObjectMeta::default() };
    target::send(
        client,
        &Write::create(&CertificateRotation { metadata, spec, ..CertificateRotation::default() }),
    )
    .await
}
