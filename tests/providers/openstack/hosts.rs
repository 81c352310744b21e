//! Boots the sandbox's hosts for a cloud other than the Local provider. They run a real etcd and API server from their
//! bootstrap data, and end with the site.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::interop::pod::free_port;
use crate::interop::site::Site;
use crate::support::{CAPSTAN, Process, output};

pub struct Hosts {
    /// Leads to the healthy API servers, as a virtual address would.
    pub endpoint: SocketAddr,
    sandbox: PathBuf,
    namespace: String,
    folder: PathBuf,
    bin_dir: PathBuf,
    _balancer: Process,
}

impl Hosts {
    pub fn start(site: &Site, namespace: &str, cluster: &str) -> Self {
        let sandbox = site.cluster.scratch.join("sandbox");
        let folder = sandbox.join(format!("clusters/{namespace}.{cluster}"));
        let endpoint = SocketAddr::from((Ipv4Addr::LOCALHOST, free_port()));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("endpoint.json"), json!(endpoint).to_string()).unwrap();
        Self {
            _balancer: Process::spawn(Command::new(CAPSTAN).args(["sandbox", "balancer"]).arg(&folder)),
            namespace: namespace.to_owned(),
            bin_dir: site.cluster.bin_dir.clone(),
            endpoint,
            sandbox,
            folder,
        }
    }

    pub fn boot(&self, name: &str, provider_id: &str, address: &str, bootstrap_data: &[u8]) {
        let at = |port: u16| format!("{address}:{port}");
        let spec = json!({
            "name": name, "providerId": provider_id, "version": "v1.34.3", "binDir": self.bin_dir,
            "sockets": {"apiServer": at(6443), "etcd": at(2379), "etcdPeer": at(2380), "kubelet": at(10250)},
        });
        let folder = self.folder.join("machines").join(name);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("bootstrap-data"), bootstrap_data).unwrap();
        fs::write(folder.join("host.json"), spec.to_string()).unwrap();
        self.switch("power-on", name);
    }

    /// The host need not have booted.
    pub fn destroy(&self, name: &str) {
        let folder = self.folder.join("machines").join(name);
        if folder.exists() {
            self.switch("power-off", name);
            fs::remove_dir_all(folder).unwrap();
        }
    }

    fn switch(&self, verb: &str, name: &str) {
        let arguments = ["sandbox", verb, name, "--namespace", &self.namespace, "--dir"];
        output(Command::new(CAPSTAN).args(arguments).arg(&self.sandbox));
    }
}
