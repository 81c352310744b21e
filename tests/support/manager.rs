//! One test's `capstan run` process.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use serde_json::{Value, json};

use super::management::{CAPSTAN, signal};
use super::{PATIENCE, Process, eventually};

const HEALTH_PORT: u16 = 9440;
pub const METRICS_PORT: u16 = 8080;

pub struct Manager {
    /// Signs in as the namespace's ServiceAccount `capi-manager`, which has the chart's rules.
    pub kubeconfig: PathBuf,
    /// Used from the next start on.
    pub flags: Vec<String>,
    /// Likewise.
    pub environment: Vec<(&'static str, String)>,
    log: PathBuf,
    /// A loopback address of its own, so its ports stay free across restarts.
    pub address: Ipv4Addr,
    process: Option<Process>,
}

impl Manager {
    pub(super) fn new(scratch: &Path, namespace: &str, controllers: &str, extra_flags: &[&str]) -> Self {
        let file = |extension| scratch.join(namespace).with_extension(extension);
        let address = own_address();
        let mut flags = vec![
            format!("--namespace={namespace}"),
            format!("--controllers={controllers}"),
            format!("--health-addr={address}:{HEALTH_PORT}"),
            format!("--diagnostics-address={address}:{METRICS_PORT}"),
        ];
        // A status that came seconds late would look like a write to a converged Machine.
        flags.push("--machine-first-status-delay=1ms".to_owned());
        flags.push("--remediation-settle-time=1ms".to_owned());
        let fixed = ["--insecure-diagnostics", "--webhook-port=0", "--logging-format=json", "--v=4"];
        flags.extend(fixed.iter().chain(extra_flags).map(|flag| flag.to_string()));
        Self {
            kubeconfig: file("kubeconfig"),
            flags,
            environment: Vec::new(),
            log: file("log"),
            address,
            process: None,
        }
    }

    /// Another process with the same account and flags, not yet started.
    pub fn replica(&self, name: &str) -> Self {
        let address = own_address();
        let flags =
            self.flags.iter().map(|flag| flag.replace(&self.address.to_string(), &address.to_string()));
        let log = self.log.with_extension(format!("{name}.log"));
        let environment = self.environment.clone();
        Self {
            kubeconfig: self.kubeconfig.clone(),
            flags: flags.collect(),
            environment,
            log,
            address,
            process: None,
        }
    }

    /// From the next start on, it talks plain HTTP to a proxy of the test's, which signs in for it.
    pub fn connect_to(&mut self, proxy: SocketAddr) {
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": format!("http://{proxy}")}}],
        });
        self.kubeconfig = self.log.with_extension("proxied");
        fs::write(&self.kubeconfig, kubeconfig.to_string()).unwrap();
    }

    pub fn spawn(&mut self) {
        assert!(self.process.is_none(), "the manager is already running");
        let log = File::options().create(true).append(true).open(&self.log).unwrap();
        let mut command = Command::new(CAPSTAN);
        command.arg("run").arg("--kubeconfig").arg(&self.kubeconfig).args(&self.flags);
        command.envs(self.environment.clone());
        self.process = Some(Process::spawn(command.stdout(Stdio::null()).stderr(log)));
    }

    /// Returns once it is ready.
    pub fn start(&mut self) {
        self.spawn();
        eventually(|| {
            self.process.as_mut().unwrap().assert_running();
            self.get("/readyz").ok_or_else(|| "the manager to be ready".to_owned())
        });
    }

    /// As a kubelet would, after the manager has lost its Lease.
    pub fn respawn_if_exited(&mut self) {
        if self.process.take_if(|process| process.has_exited()).is_some() {
            self.spawn();
        }
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn restart(&mut self) {
        self.kill();
        self.start();
    }

    /// Sends SIGTERM, and waits for the exit.
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal("TERM");
        self.wait_for_exit()
    }

    pub fn id(&self) -> u32 {
        self.process.as_ref().expect("the manager is not running").id()
    }

    pub fn signal(&self, name: &str) {
        signal(name, self.id().into());
    }

    pub fn signal_if_running(&mut self, name: &str) {
        if self.process.as_mut().is_some_and(|process| !process.has_exited()) {
            self.signal(name);
        }
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        self.process.take().expect("the manager is not running").wait_for_exit()
    }

    pub(super) fn was_started(&self) -> bool {
        self.log.exists()
    }

    /// The body at `/healthz`, `/readyz` or `/metrics`, if the status is 200.
    pub fn get(&self, path: &str) -> Option<String> {
        let port = if path == "/metrics" { METRICS_PORT } else { HEALTH_PORT };
        http_get((self.address, port), path)
    }

    pub fn pending_work(&self) -> Vec<String> {
        // The test of the metrics' access control counts the requests for them.
        if !self.flags.iter().any(|flag| flag == "--insecure-diagnostics") {
            return Vec::new();
        }
        pending_work(&self.get("/metrics").expect("the manager serves no metrics"))
    }

    /// The lines of all its runs so far, DEBUG included.
    pub fn log(&self) -> Vec<Value> {
        let text = self.log_text();
        let whole_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole_lines
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
            .collect()
    }

    pub fn errors(&self) -> Vec<String> {
        self.log().iter().filter(|line| line["level"] == "ERROR").map(Value::to_string).collect()
    }

    pub(super) fn log_size(&self) -> u64 {
        fs::metadata(&self.log).unwrap().len()
    }

    pub(super) fn log_tail(&self) -> String {
        let text = self.log_text();
        let lines: Vec<&str> = text.lines().collect();
        lines[lines.len().saturating_sub(40)..].join("\n")
    }

    fn log_text(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

/// The lines of `/metrics` that show a reconcile to be running, queued, debounced or due for a retry.
pub fn pending_work(metrics: &str) -> Vec<String> {
    let is_pending = |line: &&str| {
        let shows_work = line.starts_with("workqueue_depth{")
            || line.starts_with("controller_runtime_active_workers{")
            || (line.starts_with("capstan_requeued_objects{") && !line.contains(r#"cause="deadline""#));
        shows_work && line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() > 0.0
    };
    metrics.lines().filter(is_pending).map(str::to_owned).collect()
}

/// The body, if the status is 200.
pub fn http_get(address: (Ipv4Addr, u16), path: &str) -> Option<String> {
    let mut stream = TcpStream::connect(address).ok()?;
    stream.set_read_timeout(Some(PATIENCE)).ok()?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).ok()?;
    let (head, body) = reply.split_once("\r\n\r\n")?;
    (head.split(' ').nth(1) == Some("200")).then(|| body.to_owned())
}

/// The sum of the series that start with `prefix` in a page of metrics, if there are any.
pub fn sum_of_series(metrics: &str, prefix: &str) -> Option<f64> {
    let samples = metrics.lines().filter(|line| line.starts_with(prefix));
    samples
        .map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap())
        .reduce(|sum, value| sum + value)
}

pub fn own_address() -> Ipv4Addr {
    Ipv4Addr::new(127, rand::random_range(128..255), rand::random(), rand::random())
}
