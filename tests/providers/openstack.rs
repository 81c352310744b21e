//! The OpenStack provider's manager, with a simulated cloud whose servers are the sandbox's hosts.

mod cloud;
mod hosts;

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use self::cloud::Cloud;
use self::hosts::Hosts;
use super::controller::{self, Release};
use super::{assert_at_rest, objects_in, start_capstan};
use crate::interop::pod::Pod;
use crate::interop::site::Site;
use crate::interop::{given, text};
use crate::support::{Test, condition, eventually, finished_workers, patiently, provider};

const BASTION: &str = "demo-bastion";
const IMAGES: [&str; 2] = ["00000000-0000-4000-8000-000000000001", "00000000-0000-4000-8000-000000000002"];

#[test]
#[ignore = "needs OPENSTACK_MANAGER and OPENSTACK_SOURCE"]
fn a_cluster_waits_for_slow_servers_and_is_then_rolled_out_and_deleted() {
    let site = Site::start();
    let capstan = start_capstan(&site);
    let _provider = start_provider(&site);
    let test = site.namespace("demo");
    let hosts = Hosts::start(&site, "demo", "demo");
    let endpoint = hosts.endpoint;
    let cloud = Cloud::start(hosts);
    let manifest = fs::read_to_string("tests/providers/openstack/cluster.yaml")
        .unwrap()
        .replace("$AUTH_URL", &cloud.auth_url())
        .replace("$NETWORK", cloud::NETWORK)
        .replace("$IMAGE", IMAGES[0])
        .replace("$HOST", &endpoint.ip().to_string())
        .replace("$PORT", &endpoint.port().to_string());
    eventually(|| test.try_apply(&manifest).map_err(|(_, refusal)| refusal));

    // The bastion and the first control-plane server stay in BUILD, and the provider polls them.
    patiently(|| match cloud.servers() {
        servers if servers.len() == 2 => Ok(()),
        servers => Err(format!("two servers, not {servers:#?}")),
    });
    assert_at_rest(&site, &capstan);
    let machines = test.list("Machine");
    let first = machines.iter().find(|it| it["spec"]["bootstrap"]["dataSecretName"].is_string()).unwrap();
    let infrastructure = condition(first, "InfrastructureReady");
    assert_eq!([&infrastructure["status"], &infrastructure["reason"]], ["False", "InstanceNotReady"]);
    assert_eq!(condition(&test.get("Cluster/demo"), "Available")["status"], "False");
    assert!(capstan.log().lines().any(|it| it.contains("waiting") && it.contains(name(first))));

    // The cluster does not need its bastion.
    let old = await_finished(&test, &cloud, IMAGES[0]);
    cloud.finish_building(|_| true);
    let infrastructure = text(&test.get("Cluster/demo")["spec"]["infrastructureRef"]["name"]).to_owned();
    test.wait_field(&format!("OpenStackCluster/{infrastructure}"), "/status/bastion/state", "ACTIVE");
    assert_at_rest(&site, &capstan);

    let variables = json!([{"name": "image", "value": IMAGES[1]}]);
    test.patch("Cluster/demo", json!({"spec": {"topology": {"variables": variables}}}));
    assert!(await_finished(&test, &cloud, IMAGES[1]).is_disjoint(&old));
    assert_at_rest(&site, &capstan);

    test.delete("Cluster/demo");
    patiently(|| {
        let mut left = objects_in(&site, "demo");
        left.retain(|it| !it.ends_with("/openstack") && it != "Secret/clouds");
        left.is_empty().then_some(()).ok_or(format!("only the class to be left, not {left:#?}"))
    });
    assert_eq!((cloud.servers(), cloud.ports()), (Vec::new(), Vec::new()));
    assert_eq!(site.kubectl("get events --namespace=demo --field-selector=reason=ReconcileFailed"), "");
    capstan.stop();
}

fn start_provider(site: &Site) -> Pod {
    // The provider watches the images of the OpenStack Resource Controller, even where none is used.
    let images = provider::crd("Image").to_string().replace(provider::GROUP, "openstack.k-orc.cloud");
    site.cluster.install(&[serde_json::from_str(&images.replace(r#""v1""#, r#""v1alpha1""#)).unwrap()]);
    let manifests = given("OPENSTACK_SOURCE").join("config/default");
    Release::build(site, "infrastructure-openstack", &manifests).install(site, &[]);
    controller::run(site, "capo-system", &given("OPENSTACK_MANAGER"), |command, ports, certificates| {
        command.arg(format!("--health-addr=127.0.0.1:{}", ports.health));
        command.arg(format!("--webhook-port={}", ports.webhook));
        command.arg("--webhook-cert-dir").arg(certificates);
        command.args(["--leader-elect=false", "--diagnostics-address=0"]);
    })
}

/// Lets all servers but the bastion boot, until the Cluster is finished and each Machine has a server with `image`.
/// Returns the Machines' names.
fn await_finished(test: &Test, cloud: &Cloud, image: &str) -> BTreeSet<String> {
    patiently(|| {
        cloud.finish_building(|server| server != BASTION);
        let (cluster, machines) = (test.get("Cluster/demo"), test.list("Machine"));
        let servers = Vec::from_iter(cloud.servers().into_iter().filter(|it| it["name"] != BASTION));
        let is_served = |machine: &Value| {
            servers.iter().any(|it| {
                machine["spec"]["providerID"] == format!("openstack:///{}", text(&it["id"]))
                    && machine["status"]["nodeRef"]["name"] == it["name"]
                    && it["image"]["id"] == image
            })
        };
        let is_finished = finished_workers(&cluster) == Some(2)
            && condition(&cluster, "RollingOut")["status"] == "False"
            && (machines.len(), servers.len()) == (3, 3)
            && machines.iter().all(is_served);
        let names = machines.iter().map(|it| name(it).to_owned());
        is_finished.then(|| names.collect()).ok_or(format!("{image} everywhere in {:#}", cluster["status"]))
    })
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}
