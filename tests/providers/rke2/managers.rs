//! RKE2's two managers, Metal3's provider and the baremetal operator.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::Value;

use crate::interop::given;
use crate::interop::pod::Pod;
use crate::interop::site::Site;
use crate::providers::controller::{self, Release};
use crate::support::{output, provider};

pub fn start(site: &Site) -> Vec<Pod> {
    let (rke2, metal3) = (given("RKE2_SOURCE"), given("METAL3_SOURCE"));
    let providers = [
        ("bootstrap-rke2", rke2.join("bootstrap"), "rke2-bootstrap-system", "RKE2_BOOTSTRAP_MANAGER"),
        (
            "control-plane-rke2",
            rke2.join("controlplane"),
            "rke2-control-plane-system",
            "RKE2_CONTROL_PLANE_MANAGER",
        ),
        ("infrastructure-metal3", metal3, "capm3-system", "METAL3_MANAGER"),
    ];
    for (label, source, ..) in &providers {
        Release::build(site, label, &source.join("config/default"));
    }
    site.clusterctl("init --bootstrap rke2 --control-plane rke2 --infrastructure metal3");
    site.cluster.install(&[address_claims()]);
    let mut pods = vec![start_baremetal_operator(site)];
    pods.extend(providers.map(|(_, _, namespace, program)| {
        controller::run(site, namespace, &given(program), |command, ports, certificates| {
            command.args(["--leader-elect=false", "--diagnostics-address=0"]);
            command.arg(format!("--health-addr=127.0.0.1:{}", ports.health));
            command.arg(format!("--webhook-port={}", ports.webhook));
            command.arg("--webhook-cert-dir").arg(certificates);
            // The fixture provisioner has one power switch for all hosts, so Metal3 must leave free hosts on.
            command.env("CAPM3_FAST_TRACK", "true");
        })
    }));
    pods
}

/// Metal3 watches this kind of its IPAM provider, even where no cluster asks for an address.
fn address_claims() -> Value {
    let crd = provider::crd("IPClaim").to_string().replace(provider::GROUP, "ipam.metal3.io");
    serde_json::from_str(&crd.replace(r#""v1""#, r#""v1alpha1""#)).unwrap()
}

/// Its fixture provisioner takes hosts through their states, and contacts neither Ironic nor a BMC.
fn start_baremetal_operator(site: &Site) -> Pod {
    let mut apply = site.command(site.cluster.bin_dir.join("kubectl"), "apply --server-side --kustomize");
    output(apply.arg(given("BAREMETAL_SOURCE").join("config")));
    let program = given("BAREMETAL_MANAGER");
    controller::run(site, "baremetal-operator-system", &program, |command, ports, certificates| {
        command.args(["--provisioner=fixture", "--enable-leader-election=false", "--metrics-addr=0"]);
        command.arg(format!("--health-addr=127.0.0.1:{}", ports.health));
        command.arg(format!("--webhook-port={}", ports.webhook));
        // It has no flag for the folder of its certificate.
        let temporary = site.cluster.scratch.join("baremetal-operator");
        fs::create_dir_all(temporary.join("k8s-webhook-server")).unwrap();
        symlink(certificates, temporary.join("k8s-webhook-server/serving-certs")).unwrap();
        command.env("TMPDIR", temporary);
    })
}
