//! The management cluster: etcd, kube-apiserver and kube-controller-manager, with Capstan's CRDs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use capstan_api::pki::{self, Algorithm, Authority, KeyPair, Subject};
use capstan_api::{self, SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::client::{Client, condition, text};
use crate::{KUBECONFIG, PROVIDER, Sandbox, Settings, files, network};

pub(super) const AUDIT_LOG: &str = "audit.log";

const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const LIFETIME: SignedDuration = SignedDuration::from_hours(10 * 365 * 24);

pub(super) struct Management<'a> {
    pub sandbox: &'a Sandbox,
    pub settings: &'a Settings,
}

impl Management<'_> {
    /// Starts whatever is not running, and returns an administrator's client.
    pub async fn start(&self, crds: Vec<Value>) -> Result<Client> {
        let admin = self.sandbox.dir.join(KUBECONFIG);
        if !admin.exists() {
            self.write_credentials(&admin)?;
        }
        let client = Client::from_kubeconfig(&admin).await?;
        self.serve("etcd", &self.etcd_flags(), async || network::check_listening(self.settings.etcd).await)
            .await?;
        files::write_json(&self.path("audit-policy.json"), &audit_policy())?;
        self.serve(API_SERVER, &self.api_server_flags(), async || client.ready().await).await?;

        // The garbage collector looks for new kinds only every 30 seconds, so the CRDs are installed before it starts.
        self.install_crds(&client, crds).await?;
        let has_worked =
            async || client.get("/api/v1/namespaces/default/serviceaccounts/default").await.map(drop);
        self.serve(CONTROLLER_MANAGER, &self.controller_manager_flags(), has_worked).await?;
        Ok(client)
    }

    async fn serve(&self, name: &str, flags: &[String], probe: impl AsyncFn() -> Result<()>) -> Result<()> {
        self.sandbox.process(name).serve(&self.settings.bin_dir.join(name), flags, probe).await
    }

    async fn install_crds(&self, client: &Client, crds: Vec<Value>) -> Result<()> {
        let mut paths = Vec::new();
        for crd in [crds, capstan_api::local::crds()].concat() {
            let name = text(&crd["metadata"]["name"]);
            let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}");
            client.apply(&path, &crd).await.with_context(|| format!("cannot install the CRD {name}"))?;
            paths.push(path);
        }
        let established = async || {
            for path in &paths {
                let crd = client.get(path).await?;
                let name = text(&crd["metadata"]["name"]);
                ensure!(condition(&crd, "Established")["status"] == "True", "{name} is not established");
            }
            Ok(())
        };
        self.serve(API_SERVER, &self.api_server_flags(), established).await
    }

    fn write_credentials(&self, admin: &Path) -> Result<()> {
        let (now, algorithm) = (Timestamp::now(), Algorithm::EcdsaP256);
        let save = |name: &str, pair: KeyPair| -> Result<KeyPair> {
            files::write(&self.path(&format!("pki/{name}.crt")), &pair.certificate)?;
            files::write(&self.path(&format!("pki/{name}.key")), &pair.key)?;
            Ok(pair)
        };
        let authority = |name| -> Result<Authority> {
            Ok(Authority::load(&save(name, Authority::generate(name, algorithm, LIFETIME, now)?)?)?)
        };
        let issue = |authority: &Authority, subject| authority.issue(subject, algorithm, LIFETIME, now);
        let address = self.settings.api_server.ip().to_string();
        let hosts = &[address.as_str()];

        let (ca, etcd_ca) = (authority("ca")?, authority("etcd-ca")?);
        save("etcd", issue(&etcd_ca, Subject::Server { name: "etcd", hosts })?)?;
        save("etcd-client", issue(&etcd_ca, Subject::Client { name: API_SERVER, groups: &[] })?)?;
        save(API_SERVER, issue(&ca, Subject::Server { name: API_SERVER, hosts })?)?;
        save("service-accounts", KeyPair::for_service_accounts(algorithm)?)?;

        let server = format!("https://{}", self.settings.api_server);
        // The administrator's kubeconfig is written last, because its existence shows that all credentials are
        // complete.
        for (name, path) in [
            (CONTROLLER_MANAGER, self.sandbox.kubeconfig_of(CONTROLLER_MANAGER)),
            ("capstan-local-provider", self.sandbox.kubeconfig_of(PROVIDER)),
            ("admin", admin.to_owned()),
        ] {
            let client = issue(&ca, Subject::Client { name, groups: &["system:masters"] })?;
            files::write(&path, pki::kubeconfig("capstan-sandbox", &server, ca.bundle(), name, &client))?;
        }
        Ok(())
    }

    fn etcd_flags(&self) -> Vec<String> {
        let Settings { etcd, etcd_peer, .. } = self.settings;
        let mut flags = vec![
            "--name=management".to_owned(),
            "--logger=zap".to_owned(),
            "--enable-grpc-gateway=false".to_owned(),
            self.file_flag("data-dir", "etcd"),
            format!("--listen-client-urls=https://{etcd}"),
            format!("--advertise-client-urls=https://{etcd}"),
            format!("--listen-peer-urls=https://{etcd_peer}"),
            format!("--initial-advertise-peer-urls=https://{etcd_peer}"),
            format!("--initial-cluster=management=https://{etcd_peer}"),
        ];
        for side in ["", "peer-"] {
            flags.extend([
                format!("--{side}client-cert-auth"),
                self.file_flag(&format!("{side}trusted-ca-file"), "pki/etcd-ca.crt"),
                self.file_flag(&format!("{side}cert-file"), "pki/etcd.crt"),
                self.file_flag(&format!("{side}key-file"), "pki/etcd.key"),
            ]);
        }
        flags
    }

    fn api_server_flags(&self) -> Vec<String> {
        let Settings { api_server, etcd, .. } = self.settings;
        vec![
            format!("--bind-address={}", api_server.ip()),
            format!("--advertise-address={}", api_server.ip()),
            format!("--secure-port={}", api_server.port()),
            // Endpoints may not be loopback addresses. Service IPs may, which lets a local process serve a Service.
            "--endpoint-reconciler-type=none".to_owned(),
            "--service-cluster-ip-range=127.20.0.0/16".to_owned(),
            "--authorization-mode=RBAC".to_owned(),
            // As in kubeadm's clusters. Some providers' Deployments are refused without it.
            "--allow-privileged".to_owned(),
            format!("--etcd-servers=https://{etcd}"),
            self.file_flag("etcd-cafile", "pki/etcd-ca.crt"),
            self.file_flag("etcd-certfile", "pki/etcd-client.crt"),
            self.file_flag("etcd-keyfile", "pki/etcd-client.key"),
            self.file_flag("client-ca-file", "pki/ca.crt"),
            self.file_flag("tls-cert-file", "pki/kube-apiserver.crt"),
            self.file_flag("tls-private-key-file", "pki/kube-apiserver.key"),
            format!("--service-account-issuer=https://{api_server}"),
            self.file_flag("service-account-key-file", "pki/service-accounts.crt"),
            self.file_flag("service-account-signing-key-file", "pki/service-accounts.key"),
            self.file_flag("audit-policy-file", "audit-policy.json"),
            self.file_flag("audit-log-path", AUDIT_LOG),
            "--audit-log-maxsize=100".to_owned(),
            "--audit-log-maxbackup=1".to_owned(),
        ]
    }

    fn controller_manager_flags(&self) -> Vec<String> {
        let controllers = ["garbage-collector", "namespace", "serviceaccount", "clusterrole-aggregation"];
        vec![
            format!("--kubeconfig={}", self.sandbox.kubeconfig_of(CONTROLLER_MANAGER).display()),
            format!("--controllers={}", controllers.map(|name| format!("{name}-controller")).join(",")),
            // As in kubeadm's clusters. The webhooks know the garbage collector by its ServiceAccount.
            "--use-service-account-credentials".to_owned(),
            "--leader-elect=false".to_owned(),
            "--secure-port=0".to_owned(),
        ]
    }

    fn path(&self, name: &str) -> PathBuf {
        self.sandbox.management().join(name)
    }

    fn file_flag(&self, flag: &str, name: &str) -> String {
        format!("--{flag}={}", self.path(name).display())
    }
}

/// Logs each write, except the API server's own. Bodies are not logged, so no Secret is.
fn audit_policy() -> Value {
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            {"level": "None", "users": ["system:apiserver"]},
            {"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]},
        ],
    })
}
