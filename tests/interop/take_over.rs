//! A fleet goes from upstream to Capstan and back, by the steps in docs/take-over.md.

use super::cert_manager::INJECT;
use super::fleet::Fleet;
use super::output;
use super::site::Site;
use crate::support::CAPSTAN;

#[test]
#[ignore = "needs upstream's programs"]
fn a_fleet_goes_to_capstan_and_back_with_nothing_replaced() {
    let site = Site::start();
    let upstream = site.install_upstream();
    let fleet = Fleet::build(&site);
    fleet.assert_rolls("medium", 2);

    let preflight = |flags: &str| output(&mut site.command(CAPSTAN.into(), &format!("preflight {flags}")));
    let capstan = fleet.assert_harmless("take-over", || {
        assert_eq!(preflight(""), "2 Clusters checked: 0 findings.\n");
        upstream.stop();
        site.clusterctl("delete --core cluster-api --bootstrap kubeadm");
        site.kubectl(&format!("annotate crd --selector clusterctl.cluster.x-k8s.io {INJECT}-"));
        let capstan = site.install_capstan("--take-ownership --force-conflicts");
        site.kubectl("wait clusters --all --all-namespaces --for=condition=TakeOverHeld=false");
        capstan
    });
    fleet.add_cluster("young");
    fleet.converge();
    fleet.assert_scales(&["classy", "young"], 3);
    fleet.assert_rolls("large", 3);

    let upstream = fleet.assert_harmless("hand-back", || {
        assert_eq!(preflight("--hand-back"), "3 Clusters checked: 0 findings.\n");
        capstan.stop();
        site.helm("uninstall capstan");
        site.clusterctl("delete --core cluster-api --bootstrap kubeadm");
        site.install_upstream()
    });
    fleet.assert_scales(&["classy", "young"], 4);
    upstream.stop();
}
