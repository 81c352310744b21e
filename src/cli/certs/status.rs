//! `capstan certs status`. `-o json` prints these types, so their field names and values are a public interface.

use std::io::{self, Write};

use anyhow::Result;
use capstan_api::fleet::{CertificateRotation, RotationStage};
use capstan_api::names::{condition, secret};
use capstan_api::pki::{self, CertificateSettings, KeyPair, SecretPurpose};
use capstan_api::{MetaExt, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use serde::Serialize;

use crate::cli::output::Format;
use crate::cli::table;
use crate::cli::target::{self, ClusterArgs};
use crate::cli::text::{sanitize, sanitize_json};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    target: ClusterArgs,
    /// The output format.
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

#[derive(Serialize)]
struct Report {
    certificates: Vec<Row>,
    rotation: Option<Rotation>,
}

#[derive(Serialize)]
struct Row {
    /// As KIND/NAME.
    object: String,
    role: Role,
    /// A short digest of the public key.
    key: Option<String>,
    expires: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Serialize)]
enum Role {
    /// Its private key is in the Secret.
    Signing,
    Trusted,
    Client,
    Serving,
    Unreadable,
}

#[derive(Serialize)]
struct Rotation {
    stage: Option<RotationStage>,
    reason: String,
    message: String,
}

impl Args {
    pub(super) async fn run(self) -> Result<()> {
        let (client, cluster) = self.target.locate().await?;
        target::read_cluster(&client, &cluster).await?;
        let mut certificates: Vec<Row> = Vec::new();
        for purpose in CertificateSettings::default().purposes() {
            let found =
                target::read::<Secret>(&client, &cluster.sibling(purpose.secret_name(&cluster.name))).await?;
            certificates.extend(found.iter().flat_map(|secret| rows_of(purpose, secret)));
        }
        let name = secret::kubeconfig(&cluster.name);
        let kubeconfig = target::read::<Secret>(&client, &cluster.sibling(&name)).await?;
        let validity = kubeconfig.and_then(|it| pki::kubeconfig_validity(&it.data?.get(secret::VALUE)?.0));
        certificates.extend(validity.map(|it| Row {
            object: format!("Secret/{name}"),
            role: Role::Client,
            key: None,
            expires: Some(it.not_after),
        }));
        for machine in target::list_machines(&client, &cluster).await? {
            let object = format!("Machine/{}", machine.metadata.name());
            certificates.extend(machine.status.certificates_expiry_date.map(|it| Row {
                object,
                role: Role::Serving,
                key: None,
                expires: Some(it.0),
            }));
        }
        let rotation = target::read::<CertificateRotation>(&client, &cluster).await?.map(|it| {
            let state = it.status.conditions.state(condition::COMPLETED);
            Rotation { stage: it.status.stage, reason: state.reason, message: state.message }
        });
        let report = Report { certificates, rotation };
        let text = match self.output {
            Format::Json => sanitize_json(&serde_json::to_string_pretty(&report)?),
            Format::Text => report.lines().join("\n"),
        };
        Ok(writeln!(io::stdout(), "{text}")?)
    }
}

/// A row for each certificate or public key in the Secret.
fn rows_of(purpose: SecretPurpose, secret: &Secret) -> Vec<Row> {
    let object = format!("Secret/{}", secret.metadata.name());
    let Ok(pair) = purpose.read(secret) else {
        return vec![Row { object, role: Role::Unreadable, key: None, expires: None }];
    };
    let signer = pair.key_fingerprint();
    let row = |certificate: String| {
        let expires = pki::validity(&certificate).ok().map(|it| it.not_after);
        let key = KeyPair { certificate, key: String::new() }.public_fingerprints().pop();
        Row {
            object: object.clone(),
            role: if key == signer { Role::Signing } else { Role::Trusted },
            key,
            expires,
        }
    };
    pair.split_bundle().into_iter().map(row).collect()
}

impl Report {
    fn lines(&self) -> Vec<String> {
        let cells = |row: &Row| {
            let days_left =
                |time: Timestamp| (time.duration_since(Timestamp::now()).as_hours() / 24).to_string();
            [
                sanitize(&row.object),
                format!("{:?}", row.role),
                row.key.clone().unwrap_or_default(),
                row.expires.map(|it| it.strftime("%Y-%m-%d").to_string()).unwrap_or_default(),
                row.expires.map(days_left).unwrap_or_default(),
            ]
        };
        let mut lines = table::lines(
            ["OBJECT", "ROLE", "KEY", "EXPIRES", "DAYS"],
            &Vec::from_iter(self.certificates.iter().map(cells)),
        );
        lines.push(match &self.rotation {
            None => "There is no rotation.".to_owned(),
            Some(Rotation { stage: None, .. }) => "The rotation has not begun.".to_owned(),
            Some(Rotation { stage: Some(RotationStage::Completed), .. }) => {
                "The last rotation is complete.".to_owned()
            }
            Some(Rotation { stage: Some(RotationStage::Reverted), .. }) => {
                "The last rotation was taken back.".to_owned()
            }
            Some(Rotation { stage: Some(stage), .. }) => format!("The rotation is at the stage {stage:?}."),
        });
        lines.insert(lines.len() - 1, String::new());
        lines.extend(self.rotation.iter().flat_map(|it| it.message.lines()).map(sanitize));
        lines
    }
}
