//! A cluster's CAs and ServiceAccount key are rotated while a client writes to it.

use super::{Demo, NEW, OLD};
use crate::support::rotation::OldCredentials;
use crate::support::{Client, condition, output};

fn rotate(kind: &str, version: &str, replicas: u32) {
    let demo = Demo::found(kind, version);
    demo.scale(&demo.control_plane, replicas);
    demo.converge("all members", |_| {});
    let (old, client) = (OldCredentials::save(&demo.kubeconfig()), Client::start(&demo.kubeconfig()));

    output(&mut demo.capstan("certs rotate demo --yes"));
    for stage in ["Sign", "Drop", "Completed"] {
        demo.wait(&format!("the stage {stage}"), || {
            demo.save_kubeconfig();
            demo.test.get("CertificateRotation/demo")["status"]["stage"] == stage
        });
    }
    let written = client.finish();
    println!("{kind}: {written}\n{}", output(&mut demo.capstan("certs status demo")));
    written.assert_all_among(&demo.kubectl("get configmaps -o=jsonpath={.items[*].metadata.name}"));
    assert_eq!((old.are_accepted(), old.is_ca_published()), ([false; 2], [false; 3]));

    demo.converge("at rest", |_| {});
    assert_eq!(condition(&demo.test.get(&demo.control_plane), "EtcdClusterHealthy")["status"], "True");
    // kube-proxy signs in with a ServiceAccount's token, and its log comes through the kubelet.
    for log in demo.kube_proxy_logs() {
        assert!(
            log.contains("Caches are synced") && !log.contains("Unauthorized") && !log.contains("x509"),
            "{log}"
        );
    }
    demo.finish();
}

#[test]
#[ignore = "needs root and Debian's packages"]
fn a_kubeadm_control_plane_of_three_loses_no_write_and_refuses_the_old_credentials() {
    rotate("KubeadmControlPlane", NEW, 3);
}

#[test]
#[ignore = "needs root and Debian's packages"]
fn a_control_plane_of_one_loses_no_write_and_refuses_the_old_credentials() {
    rotate("ControlPlane", OLD, 1);
}
