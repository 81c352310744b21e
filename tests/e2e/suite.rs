//! Runs one spec of the suite against a management cluster that is ready.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::releases::Releases;
use super::templates::upstream_file;
use crate::interop::site::Site;
use crate::interop::{given, items, text};
use crate::support::{Process, provider};

pub struct Suite {
    pub site: Site,
    pub runtime: Runtime,
    settings: PathBuf,
    releases: Releases,
}

impl Suite {
    /// `provider` is the infrastructure provider's name in clusterctl's configuration. `variables` take the place of the
    /// suite's own.
    pub fn prepare(site: Site, provider: &str, variables: Value) -> Self {
        let upstream = fs::read_to_string(upstream_file("config/docker.yaml")).unwrap();
        let mut upstream: Value = serde_saphyr::from_str(&upstream).unwrap();
        json_patch::merge(&mut upstream["variables"], &variables);
        // The time limits stay. Polling more often only ends a wait sooner.
        for interval in upstream["intervals"].as_object_mut().unwrap().values_mut() {
            if interval[1] == "10s" {
                interval[1] = "2s".into();
            }
        }
        let providers = [
            ("cluster-api", "CoreProvider"),
            ("kubeadm", "BootstrapProvider"),
            ("kubeadm", "ControlPlaneProvider"),
            (provider, "InfrastructureProvider"),
        ];
        let content = json!({
            "providers": providers.map(|(name, r#type)| json!({"name": name, "type": r#type})),
            "variables": upstream["variables"],
            "intervals": upstream["intervals"],
        });
        let settings = site.cluster.scratch.join("e2e.yaml");
        fs::write(&settings, content.to_string()).unwrap();

        let mut clusterctl: Value = serde_json::from_slice(&fs::read(&site.configuration).unwrap()).unwrap();
        json_patch::merge(&mut clusterctl, &upstream["variables"]);
        fs::write(&site.configuration, clusterctl.to_string()).unwrap();

        report_deployments_available(&site);
        let runtime = Runtime::new().unwrap();
        let releases = Releases::serve(&runtime, &site.cluster.scratch);
        Self { site, runtime, settings, releases }
    }

    /// `title` must be in the full text of exactly one spec. The suite's log and its dumps of objects are kept in
    /// `target/tmp/e2e/NAME`, with `manager_log`.
    pub fn run(&self, title: &str, manager_log: impl Fn() -> String) {
        let name = std::thread::current().name().unwrap().replace("::", "-");
        let artifacts = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("e2e").join(name);
        fs::remove_dir_all(&artifacts).ok();
        fs::create_dir_all(&artifacts).unwrap();
        let log = File::create(artifacts.join("suite.log")).unwrap();

        let mut command =
            self.site.command(given("E2E_SUITE"), "-e2e.use-existing-cluster -ginkgo.no-color -ginkgo.v");
        command.arg(format!("-ginkgo.focus={}", regex::escape(title)));
        command
            .arg("-e2e.config")
            .arg(&self.settings)
            .arg("-e2e.clusterctl-config")
            .arg(&self.site.configuration);
        command.arg("-e2e.artifacts-folder").arg(&artifacts).current_dir(upstream_file(""));
        command.env("PATH", &self.site.cluster.bin_dir).env("DOCKER_HOST", closed_docker_host());
        // The suite leaves workload clusters' kubeconfigs in its temporary folder.
        let temporary = tempfile::tempdir().unwrap();
        command.env("TMPDIR", temporary.path());
        self.releases.point_at(&mut command);
        let logged_before = manager_log().len();
        let exit = Process::spawn(command.stdout(log.try_clone().unwrap()).stderr(log)).wait_without_limit();

        let manager_log = manager_log().split_off(logged_before);
        fs::write(artifacts.join("capstan.log"), &manager_log).unwrap();
        let said = String::from_utf8_lossy(&fs::read(artifacts.join("suite.log")).unwrap()).into_owned();
        let failure = said.lines().skip_while(|line| !line.contains("[FAILED]")).take(12);
        assert!(exit.success(), "{}\nSee {}", Vec::from_iter(failure).join("\n"), artifacts.display());
        assert!(said.contains("SUCCESS! -- 1 Passed | 0 Failed"), "{title:?} does not pick exactly one spec");
        let errors = Vec::from_iter(manager_log.lines().filter(|line| line.contains(r#""level":"ERROR""#)));
        assert!(errors.is_empty(), "Capstan logged errors: {errors:#?}");
    }
}

/// Both the suite and the Dev provider would otherwise use this computer's Docker.
pub fn closed_docker_host() -> String {
    format!("tcp://{}:1", Ipv4Addr::LOCALHOST)
}

/// The suite waits for that, and the managers run as processes.
fn report_deployments_available(site: &Site) {
    for deployment in items(&site.cluster.get("/apis/apps/v1/deployments").unwrap()["items"]) {
        let [namespace, name] = ["namespace", "name"].map(|field| text(&deployment["metadata"][field]));
        let status = json!({"conditions": [provider::reported("Available", "True", "RunsAsProcess", "")]});
        site.namespace(namespace).patch_status(&format!("Deployment/{name}"), status);
    }
}
