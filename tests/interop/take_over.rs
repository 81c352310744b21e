//! A fleet goes from upstream to Capstan and back.

use serde_json::json;

use super::fleet::Fleet;
use super::site::Site;

#[test]
#[ignore = "needs upstream's programs"]
fn a_fleet_goes_to_capstan_and_back_with_nothing_replaced() {
    let site = Site::start_with_lasting_tokens();
    let upstream = site.install_upstream();
    let fleet = Fleet::build(&site);
    fleet.assert_rolls("medium", 2);

    for host in fleet.test.names("InfraMachine") {
        fleet.test.patch(
            &format!("InfraMachine/{host}"),
            json!({"metadata": {"annotations": {"example.com/rack": "a"}}}),
        );
    }
    let capstan = fleet.assert_harmless("take-over", || site.take_over(upstream));
    for host in fleet.test.list("InfraMachine") {
        assert_eq!(
            host["metadata"]["annotations"]["example.com/rack"], "a",
            "a provider's annotation is gone"
        );
    }
    fleet.add_cluster("young");
    fleet.converge();
    fleet.assert_scales(&["classy", "young"], 3);
    fleet.assert_rolls("large", 3);

    let upstream = fleet.assert_harmless("hand-back", || site.hand_back(capstan));
    fleet.assert_scales(&["classy", "young"], 4);
    upstream.stop();
}
