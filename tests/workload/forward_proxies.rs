//! Which proxy a connection goes through. The proxies here only say what they were asked for.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::fixtures::apply_cluster;
use crate::support::{Test, eventually};

fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

fn first_request(proxy: &TcpListener) -> String {
    let (stream, _) = eventually(|| proxy.accept().map_err(|_| "a connection to the proxy".to_owned()));
    stream.set_nonblocking(false).unwrap();
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

#[test]
fn no_proxy_may_have_empty_entries_and_does_not_overrule_a_kubeconfigs_own_proxy() {
    let ((general, general_address), (own, own_address)) = (listen(), listen());
    let mut test = Test::prepare("cluster", &[]);
    test.manager.environment =
        vec![("HTTPS_PROXY", general_address), ("NO_PROXY", ",127.0.0.1,,elsewhere.test,".to_owned())];
    test.manager.start();
    super::connect_demo(&test, &test.kubeconfig("workload"));
    assert!(general.accept().is_err());

    let add = |name: &str, cluster: Value| {
        let mut kubeconfig: Value = serde_json::from_str(&test.kubeconfig("workload")).unwrap();
        json_patch::merge(&mut kubeconfig["clusters"][0]["cluster"], &cluster);
        test.write_kubeconfig(name, &kubeconfig.to_string());
        apply_cluster(&test, name, json!({"paused": false}));
    };
    add("own", json!({"server": "https://127.0.0.1:1", "proxy-url": format!("http://{own_address}")}));
    assert_eq!(first_request(&own), "CONNECT 127.0.0.1:1 HTTP/1.1");
    // Only the proxy would look this name up.
    add("general", json!({"server": "https://api.demo.test:6443"}));
    assert_eq!(first_request(&general), "CONNECT api.demo.test:6443 HTTP/1.1");
    for name in ["Cluster/own", "Cluster/general"] {
        test.delete(name);
        test.wait_gone(name);
    }
    test.finish();
}
