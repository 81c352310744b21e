//! Changes of membership on a real etcd. The test plays kubeadm and the infrastructure provider.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use capstan_api::pki::{Algorithm, Authority, Subject};
use capstan_api::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{CONTROL_PLANE, boot, declare, manifest};
use crate::control_plane::next_machine;
use crate::support::{Kubelets, Process, Test, eventually, key_pair_in};

/// The test uses the JSON gateway here, without TLS.
const CLIENT_PORT: u16 = 2381;
/// Capstan uses this one.
const TLS_CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;

struct Member {
    machine: String,
    address: Ipv4Addr,
    _process: Process,
    _data: TempDir,
}

/// Each member has a loopback address of its own, so that its ports are free.
fn new_address() -> Ipv4Addr {
    Ipv4Addr::new(127, rand::random_range(64..128), rand::random(), rand::random_range(1..255))
}

fn peer_url(address: Ipv4Addr) -> String {
    format!("http://{address}:{PEER_PORT}")
}

/// As kubeadm sets them, with a new certificate in `folder`.
fn tls_flags(test: &Test, folder: &Path) -> Vec<String> {
    let authority = key_pair_in(&test.get("Secret/demo-etcd"));
    let subject = Subject::Server { name: "etcd", hosts: &["localhost"] };
    let day = SignedDuration::from_hours(24);
    let own = Authority::load(&authority)
        .unwrap()
        .issue(subject, Algorithm::EcdsaP256, day, Timestamp::now())
        .unwrap();
    let mut flags = vec!["--client-cert-auth".to_owned()];
    for (flag, content) in
        [("trusted-ca", authority.certificate), ("cert", own.certificate), ("key", own.key)]
    {
        fs::write(folder.join(flag), content).unwrap();
        flags.push(format!("--{flag}-file={}", folder.join(flag).display()));
    }
    flags
}

impl Member {
    /// Founds the cluster, or joins it through `voter` as kubeadm does: first as a learner.
    fn start(test: &Test, kubelets: &Kubelets, machine: &str, voter: Option<&Self>) -> Self {
        let (address, node, data) = (new_address(), test.node_name(machine), TempDir::new().unwrap());
        let added = voter.map(|voter| (voter, eventually(|| voter.add_learner(address))));
        let mut peers = vec![format!("{node}={}", peer_url(address))];
        for other in added.iter().flat_map(|(_, reply)| reply["members"].as_array().unwrap()) {
            peers.extend(
                other["name"]
                    .as_str()
                    .map(|name| format!("{name}={}", other["peerURLs"][0].as_str().unwrap())),
            );
        }
        let client_url = format!("http://{address}:{CLIENT_PORT},https://{address}:{TLS_CLIENT_PORT}");
        let mut etcd = Command::new(test.management.bin_dir.join("etcd"));
        etcd.args(["--name", &node, "--initial-cluster", &peers.join(",")])
            .args(["--initial-cluster-state", if added.is_some() { "existing" } else { "new" }])
            .args(["--listen-client-urls", &client_url, "--advertise-client-urls", &client_url])
            .args([
                "--listen-peer-urls",
                &peer_url(address),
                "--initial-advertise-peer-urls",
                &peer_url(address),
            ])
            .args(tls_flags(test, data.path()))
            .arg("--data-dir")
            .arg(data.path().join("data"))
            .stderr(File::create(data.path().join("log")).unwrap());
        let member =
            Self { machine: machine.to_owned(), address, _process: Process::spawn(&mut etcd), _data: data };
        if let Some((voter, reply)) = added {
            eventually(|| voter.call("cluster/member/promote", json!({"ID": reply["member"]["ID"]})));
        }
        eventually(|| member.put());
        kubelets.forward_to(&node, SocketAddr::from((address, TLS_CLIENT_PORT)));
        boot(test, kubelets, machine);
        member
    }

    fn call(&self, path: &str, body: Value) -> Result<Value, String> {
        self.call_with("", path, body)
    }

    /// Each of the `headers` ends with its line break.
    fn call_with(&self, headers: &str, path: &str, body: Value) -> Result<Value, String> {
        let (body, mut reply) = (body.to_string(), String::new());
        let mut exchange = || {
            let mut stream = TcpStream::connect((self.address, CLIENT_PORT))?;
            stream.set_read_timeout(Some(Duration::from_secs(20)))?;
            write!(
                stream,
                "POST /v3/{path} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}",
                body.len()
            )?;
            stream.read_to_string(&mut reply)
        };
        exchange().map_err(|error| error.to_string())?;
        match reply.split_once("\r\n\r\n") {
            Some((head, body)) if head.split(' ').nth(1) == Some("200") => {
                Ok(serde_json::from_str(body).unwrap())
            }
            _ => Err(reply),
        }
    }

    fn add_learner(&self, address: Ipv4Addr) -> Result<Value, String> {
        self.call("cluster/member/add", json!({"peerURLs": [peer_url(address)], "isLearner": true}))
    }

    fn put(&self) -> Result<Value, String> {
        self.call("kv/put", json!({"key": "YQ==", "value": "Yg=="}))
    }

    fn member_count(&self) -> usize {
        self.call("cluster/member/list", json!({})).unwrap()["members"].as_array().unwrap().len()
    }
}

fn found(replicas: u32) -> (Test, Kubelets, Member) {
    let test = Test::start_with(
        "cluster,machine,kubeadmconfig,kubeadmcontrolplane",
        &["--remote-probe-interval=1s"],
    );
    declare(&test, replicas);
    let machine = next_machine(&test);
    let kubelets = Kubelets::start(&test, "demo");
    let first = Member::start(&test, &kubelets, &machine, None);
    test.connect_workload("demo");
    (test, kubelets, first)
}

fn finish(test: Test) {
    test.delete("Cluster/demo");
    test.wait_gone("Cluster/demo");
    test.remove_nodes();
    test.finish();
}

#[test]
fn a_host_that_is_being_destroyed_cannot_join_even_while_the_manager_is_down() {
    let (mut test, _kubelets, first) = found(3);
    let late = next_machine(&test);
    let (machine, host) = (format!("Machine/{late}"), format!("InfraMachine/{late}"));
    test.wait(&machine, |machine| machine["spec"]["bootstrap"]["dataSecretName"].is_string());
    let config = test.get(&format!("KubeadmConfig/{late}"));
    let token = config["spec"]["joinConfiguration"]["discovery"]["bootstrapToken"]["token"].as_str().unwrap();
    let token = format!("/api/v1/namespaces/kube-system/secrets/bootstrap-token-{}", &token[..6]);
    test.management.get(&token).unwrap();

    // The host is booting and has no provider ID yet. Its provider is slow to destroy it.
    test.patch(&host, json!({"metadata": {"finalizers": ["example.com/slow"]}}));
    test.apply(manifest(1, 1));
    test.wait(&host, |host| host["metadata"]["deletionTimestamp"].is_string());
    test.manager.kill();
    let refusal = first.add_learner(new_address()).unwrap_err();
    assert!(refusal.contains("too many learner members"), "{refusal}");
    assert_eq!(test.management.get(&token).unwrap_err().0, 404);
    first.put().unwrap();

    test.manager.start();
    test.settle();
    assert_eq!(first.member_count(), 2);
    test.patch(&host, json!({"metadata": {"finalizers": null}}));
    test.wait_gone(&machine);
    eventually(|| (first.member_count() == 1).then_some(()).ok_or("the placeholder's removal".to_owned()));
    test.wait_condition(CONTROL_PLANE, "Ready", "True");
    finish(test);
}

#[test]
fn with_auth_on_members_are_probed_and_they_change_once_capstans_user_has_the_role_root() {
    let (mut test, _kubelets, first) = found(3);
    let late = next_machine(&test);
    let machine = format!("Machine/{late}");
    test.wait(&machine, |machine| machine["spec"]["bootstrap"]["dataSecretName"].is_string());
    first.call("auth/user/add", json!({"name": "root", "password": "a"})).unwrap();
    first.call("auth/role/add", json!({"name": "root"})).unwrap();
    first.call("auth/user/grant", json!({"user": "root", "role": "root"})).unwrap();
    first.call("auth/enable", json!({})).unwrap();
    test.manager.restart();

    test.apply(manifest(1, 1));
    test.wait(CONTROL_PLANE, |it| it["status"]["conditions"].to_string().contains("user name not found"));
    test.wait_condition(&format!("Machine/{}", first.machine), "EtcdMemberHealthy", "True");

    let token =
        first.call("auth/authenticate", json!({"name": "root", "password": "a"})).unwrap()["token"].take();
    let as_root = format!("Authorization: {}\r\n", token.as_str().unwrap());
    let user = "cluster-api.x-k8s.io";
    first
        .call_with(&as_root, "auth/user/add", json!({"name": user, "options": {"no_password": true}}))
        .unwrap();
    first.call_with(&as_root, "auth/user/grant", json!({"user": user, "role": "root"})).unwrap();
    test.wait_gone(&machine);
    test.wait_condition(CONTROL_PLANE, "Ready", "True");
    finish(test);
}

mod long {
    use super::*;

    #[test]
    #[ignore = "etcd waits for seconds between changes of membership"]
    fn a_leader_whose_kubelet_is_down_and_a_corrupt_member_are_replaced() {
        let (test, kubelets, first) = found(3);
        let mut members = vec![first];
        let fill = |members: &mut Vec<Member>| {
            while members.len() < 3 {
                members.push(Member::start(&test, &kubelets, &next_machine(&test), members.first()));
            }
            test.wait_condition(CONTROL_PLANE, "Ready", "True");
            assert_eq!(members[0].member_count(), 3);
        };
        let delete = |member: Member| {
            let machine = format!("Machine/{}", member.machine);
            test.delete(&machine);
            test.wait_gone(&machine);
        };
        let status = |member: &Member| member.call("maintenance/status", json!({})).unwrap();
        fill(&mut members);

        let leader = members.iter().map(status).position(|it| it["leader"] == it["header"]["member_id"]);
        let leader = members.remove(leader.unwrap());
        kubelets.stop(&test.node_name(&leader.machine));
        delete(leader);
        fill(&mut members);

        let corrupt = members.remove(1);
        let alarm = json!({"action": "ACTIVATE", "alarm": "CORRUPT", "memberID": status(&corrupt)["header"]["member_id"]});
        members[0].call("maintenance/alarm", alarm).unwrap();
        assert!(members[0].put().unwrap_err().contains("corrupt cluster"));
        test.wait_condition(&format!("Machine/{}", corrupt.machine), "EtcdMemberHealthy", "False");
        delete(corrupt);
        eventually(|| members[0].put());
        fill(&mut members);
        finish(test);
    }
}
