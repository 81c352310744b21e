//! Upstream's kubeadm bootstrap manager as a provider under Capstan.

use super::fleet::Fleet;
use super::site::{BOOTSTRAP, REPLACED, Site};
use super::text;
use crate::support::Audit;

#[test]
#[ignore = "needs upstream's programs"]
fn upstreams_provider_bootstraps_every_machine_and_pool() {
    let site = Site::start();
    let capstan = site.install_capstan("--set=kubeadmBootstrap.enabled=false");
    site.await_inventory(&REPLACED[1..]);
    site.clusterctl("init --bootstrap kubeadm --infrastructure scripted");
    site.await_inventory(&[&REPLACED[..], &["infrastructure-scripted"]].concat());
    let provider = site.run_upstreams(BOOTSTRAP);
    let audit = Audit::of(&site.cluster, &format!("{BOOTSTRAP}-system"));

    let fleet = Fleet::build(&site);
    fleet.assert_rolls("medium", 2);
    let (configs, writes) = (fleet.test.list("KubeadmConfig"), audit.writes());
    assert_eq!(configs.len(), 7);
    for config in configs {
        let made = format!("create secrets {} 201", text(&config["status"]["dataSecretName"]));
        assert!(writes.contains(&made), "{made} is not in {writes:#?}");
    }
    provider.stop();
    capstan.stop();
}
