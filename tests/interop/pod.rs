//! Stands in for the kubelet and kube-proxy: runs a Deployment's manager as a process, behind its Service.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use super::{items, text};
use crate::support::{Management, Process, eventually, http_get};

pub struct Pod {
    process: Process,
    log: PathBuf,
    webhook_port: u16,
    /// Runs the Service's proxy.
    runtime: Runtime,
}

/// Where a manager listens. They start as free ports, and can be changed to suit a program that has no flag for one.
pub struct Ports {
    pub health: u16,
    pub webhook: u16,
}

/// Nothing else in this network namespace listens between the Dev provider's ports and the ephemeral range.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(25_000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Pod {
    /// Runs `program` with the arguments and the ServiceAccount of the Deployment `PREFIX-controller-manager`, and
    /// then `flags`, until it is ready. It must have the flags of Cluster API's managers.
    pub fn run(cluster: &Management, prefix: &str, program: &Path, flags: &[String]) -> Self {
        let namespace = format!("{prefix}-system");
        Self::run_as(cluster, &namespace, &format!("{prefix}-controller-manager"), program, |it, ports| {
            it.arg(format!("--health-addr=127.0.0.1:{}", ports.health));
            it.arg(format!("--webhook-port={}", ports.webhook));
            it.args(["--diagnostics-address=0", "--logging-format=json"]).args(flags);
        })
    }

    /// The same for any Deployment. `configure` adds flags and variables, and must make the program use the ports.
    pub fn run_as(
        cluster: &Management,
        namespace: &str,
        deployment: &str,
        program: &Path,
        configure: impl FnOnce(&mut Command, &mut Ports),
    ) -> Self {
        let get = |root, object| cluster.get(&format!("{root}/namespaces/{namespace}/{object}")).unwrap();
        let spec =
            get("/apis/apps/v1", format!("deployments/{deployment}"))["spec"]["template"]["spec"].take();
        let services = get("/api/v1", "services".to_owned());
        let webhooks =
            items(&services["items"]).iter().find(|it| text(&it["metadata"]["name"]).contains("webhook"));

        let mut ports = Ports { health: free_port(), webhook: free_port() };
        let [kubeconfig, log] = ["kubeconfig", "log"]
            .map(|kind| cluster.scratch.join(format!("{deployment}-{}.{kind}", ports.health)));
        fs::write(&kubeconfig, cluster.kubeconfig_of(namespace, text(&spec["serviceAccountName"]))).unwrap();
        let mut command = Command::new(program);
        command.args(items(&spec["containers"][0]["args"]).iter().map(text));
        command.env_clear().env("KUBECONFIG", kubeconfig).stderr(File::create(&log).unwrap());
        configure(&mut command, &mut ports);
        let (process, webhook_port) = (Process::spawn(&mut command), ports.webhook);
        let mut pod = Self { process, log, webhook_port, runtime: Runtime::new().unwrap() };
        if let Some(service) = webhooks {
            pod.serve(&service["spec"]);
        }
        eventually(|| {
            pod.process.assert_running();
            http_get((Ipv4Addr::LOCALHOST, ports.health), "/readyz")
                .ok_or(format!("{deployment} to be ready"))
        });
        pod
    }

    fn serve(&self, service: &Value) {
        let address = format!("{}:{}", text(&service["clusterIP"]), service["ports"][0]["port"]);
        let listener = self.runtime.block_on(TcpListener::bind(address)).unwrap();
        let target = (Ipv4Addr::LOCALHOST, self.webhook_port);
        self.runtime.spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                tokio::spawn(async move {
                    let mut far = TcpStream::connect(target).await?;
                    near.set_nodelay(true).and(far.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut near, &mut far).await
                });
            }
        });
    }

    /// Sends a review straight to a path of its webhook server, and returns the reply.
    pub fn post(&self, path: &str, review: &Value) -> Value {
        let mut config =
            kube::Config::new(format!("https://127.0.0.1:{}", self.webhook_port).parse().unwrap());
        config.accept_invalid_certs = true;
        let request = http::Request::post(path).header("content-type", "application/json");
        let request = request.body(review.to_string().into_bytes()).unwrap();
        self.runtime.block_on(async { kube::Client::try_from(config)?.request(request).await }).unwrap()
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    /// It must exit cleanly. Capstan must also have logged no error.
    pub fn stop(mut self) {
        let exit = self.process.terminate();
        assert!(exit.success(), "{exit}");
        let errors = self.errors();
        assert!(errors.is_empty(), "{errors:#?}");
    }

    /// Capstan's ERROR lines.
    pub fn errors(&self) -> Vec<String> {
        self.log().lines().filter(|line| line.contains(r#""level":"ERROR""#)).map(str::to_owned).collect()
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("{} ends:\n{}", self.log.display(), lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
