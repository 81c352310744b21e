//! Tokens and client certificates that change under a live connection.

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::{Algorithm, Authority, KeyPair, Subject};
use capstan_api::{SignedDuration, Timestamp};
use serde_json::json;

use super::proxy::{Fault, Proxy};
use super::{
    FAST_PROBES, NODE_WATCH, PROBE, await_log, await_revocation, connect_demo, count_in_log,
    edited_kubeconfig, label_node, metric, node_lists, token,
};
use crate::machine::running_machine;
use crate::support::{Test, eventually, management};

const SECRET_WATCH: &[&str] = &["/secrets?watch=true"];

/// The Node cache was filled once, and could be read ever since.
#[track_caller]
fn assert_undisturbed(test: &Test) {
    let counts = ["connected", "interrupted", "watch interrupted"].map(|line| count_in_log(test, line));
    assert_eq!((counts, node_lists(test)), ([1, 0, 0], 1));
}

#[test]
fn any_request_that_is_refused_finds_the_new_token_before_the_secrets_watch_does() {
    let mut test = Test::prepare("cluster,machine", &[FAST_PROBES]);
    let (to_management, proxy) = (Proxy::for_manager(&test), Proxy::start(&test));
    test.manager.start();
    let mut kubeconfig = proxy.route(&test.kubeconfig("first"));
    connect_demo(&test, &kubeconfig);
    let node = running_machine(&test, "a");
    assert_eq!(to_management.silence(SECRET_WATCH), 1);

    for (account, request) in [("probe", PROBE), ("watch", NODE_WATCH), ("write", "PATCH /api/v1/nodes/")] {
        let revoked = token(&kubeconfig);
        kubeconfig = proxy.route(&test.kubeconfig(account));
        test.write_kubeconfig("demo", &kubeconfig);
        proxy.fail_requests(Fault::Answer(401), &[request, &revoked]);
        label_node(&test, "a", &node, account);
        let retries = || proxy.requests(&[request, &token(&kubeconfig)]);
        eventually(|| (retries() > 0).then_some(()).ok_or(format!("a {account} with the new token")));
    }
    assert_eq!(metric(&test, r#"rest_client_requests_total{code="401""#), 3.0);
    assert_eq!(count_in_log(&test, "trying again"), 0);
    assert_undisturbed(&test);
    test.finish();
}

#[test]
fn a_token_with_no_successor_is_an_outage_until_one_is_published() {
    let test = Test::start_with("cluster", &[FAST_PROBES, "--remote-connection-grace-period=1s"]);
    let proxy = Proxy::start(&test);
    let first = proxy.route(&test.kubeconfig("first"));
    connect_demo(&test, &first);

    proxy.fail_requests(Fault::Answer(401), &[&token(&first)]);
    let failed = test.wait_condition("Cluster/demo", "RemoteConnectionProbe", "ProbeFailed");
    assert!(failed["message"].as_str().unwrap().contains("refuses the kubeconfig's credentials"), "{failed}");
    test.write_kubeconfig("demo", &proxy.route(&test.kubeconfig("successor")));
    test.wait_condition("Cluster/demo", "RemoteConnectionProbe", "True");
    assert_eq!(node_lists(&test), 1);
    assert!(!json!([test.manager.log(), test.list("Event")]).to_string().contains(&token(&first)));
    super::finish_with_default_timers(test);
}

#[test]
fn a_new_client_certificate_is_used_on_the_same_node_cache() {
    let test = Test::start_with("cluster,machine", &[FAST_PROBES]);
    let file = |name| std::fs::read(management().scratch.join("sandbox/management/pki").join(name)).unwrap();
    let authority = Authority::load(&KeyPair::from_pem(&file("ca.crt"), &file("ca.key"))).unwrap();
    let kubeconfig_of = |name: &str, group: Option<&str>| {
        let (subject, lifetime) =
            (Subject::Client { name, groups: group.as_slice() }, SignedDuration::from_hours(1));
        let pair = authority.issue(subject, Algorithm::EcdsaP256, lifetime, Timestamp::now()).unwrap();
        let [certificate, key] = [pair.certificate, pair.key].map(|pem| BASE64_STANDARD.encode(pem));
        edited_kubeconfig(
            &test,
            "/users/0/user",
            json!({"client-certificate-data": certificate, "client-key-data": key}),
        )
    };
    let first = format!("{}-first-certificate", test.namespace);
    test.apply(json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": first},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": first}],
    }));
    connect_demo(&test, &kubeconfig_of(&first, None));
    let node = running_machine(&test, "a");

    test.write_kubeconfig("demo", &kubeconfig_of("successor", Some("system:masters")));
    await_log(&test, "using new credentials", 1);
    // A certificate cannot be revoked, but its rights can.
    test.delete(&format!("ClusterRoleBinding/{first}"));
    label_node(&test, "a", &node, "rotated");
    test.settle();
    assert_undisturbed(&test);
    test.finish();
}

mod long {
    use super::*;

    #[test]
    #[ignore = "takes minutes"]
    fn twenty_rotations_with_revocation_disturb_nothing() {
        let mut test = Test::prepare("cluster,machine", &["--remote-probe-interval=1s"]);
        let to_management = Proxy::for_manager(&test);
        test.manager.start();
        let mut kubeconfig = test.kubeconfig("account-0");
        connect_demo(&test, &kubeconfig);
        let node = running_machine(&test, "a");
        test.settle();
        let version_of_cluster = || test.get("Cluster/demo")["metadata"]["resourceVersion"].clone();
        let (version, writes) = (version_of_cluster(), test.writes().len());

        for rotation in 1..=20 {
            // In the second half, only the server's refusal tells the manager of the successor.
            if rotation > 10 {
                to_management.silence(SECRET_WATCH);
            }
            let revoked = std::mem::replace(&mut kubeconfig, test.kubeconfig(&format!("account-{rotation}")));
            test.write_kubeconfig("demo", &kubeconfig);
            test.delete(&format!("ServiceAccount/account-{}", rotation - 1));
            await_revocation(&test, &revoked);
            label_node(&test, "a", &node, &format!("rotation-{rotation}"));
        }
        assert_undisturbed(&test);
        assert_eq!(version_of_cluster(), version);
        let writes = test.writes().split_off(writes);
        assert!(writes.iter().all(|write| write.starts_with("patch nodes ")), "{writes:#?}");
        let refusals = metric(&test, r#"rest_client_requests_total{code="401""#);
        assert!(refusals > 0.0);
        println!(
            "20 rotations: {refusals} requests got 401 and were repeated; no interruption, one list of Nodes"
        );
        test.finish();
    }
}
