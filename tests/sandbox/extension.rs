//! The steps of the guide to Runtime Extensions.

use std::fs::{self, File};

use crate::support::scratch::{Scratch, sample, succeed};
use crate::support::{Process, eventually, management};

#[test]
fn the_example_extension_patches_a_cluster_updates_it_in_place_and_delays_its_deletion() {
    management();
    let scratch = Scratch::new();
    succeed(&mut scratch.sandbox("up --no-example"));
    let printed = scratch.root.join("extension.out");
    let _extension = Process::spawn(scratch.sandbox("extension").stdout(File::create(&printed).unwrap()));
    let wait_for_calls = |words: &str, count: usize| {
        let has_enough = |text: &String| text.lines().filter(|line| line.starts_with(words)).count() >= count;
        eventually(|| fs::read_to_string(&printed).ok().filter(has_enough).ok_or(words.to_owned()));
    };
    wait_for_calls("Discovery", 1);
    succeed(
        scratch.kubectl_command(&scratch.dir.join("kubeconfig"), "apply -f").arg(sample("extension.yaml")),
    );
    let wait_for_workers = || {
        for count in ["upToDateReplicas", "availableReplicas"] {
            scratch.manage(&format!(
                "wait cluster/extended --timeout=8m --for=jsonpath={{.status.workers.{count}}}=2"
            ));
        }
    };
    wait_for_workers();
    let motds = || scratch.manage("get kubeadmconfigs -o=jsonpath={..files[*].content}");
    let machines = scratch.manage("get machines -o=name");
    assert_eq!(motds(), "Hello Hello");

    scratch.manage(r#"patch cluster extended --type=merge -p={"spec":{"topology":{"variables":[{"name":"motd","value":"Goodbye"}]}}}"#);
    wait_for_calls("UpdateMachine", 2);
    wait_for_workers();
    assert_eq!((motds().as_str(), scratch.manage("get machines -o=name")), ("Goodbye Goodbye", machines));

    scratch.manage("annotate cluster extended example.capstan.cluster.x-k8s.io/block=BeforeClusterDelete");
    scratch.manage("delete cluster extended --wait=false");
    wait_for_calls("BeforeClusterDelete", 2);
    assert_eq!(scratch.manage("get machines -o=jsonpath={..deletionTimestamp}"), "");
    scratch.manage("annotate cluster extended example.capstan.cluster.x-k8s.io/block-");
    scratch.manage("wait cluster/extended --timeout=8m --for=delete");
    assert_eq!(scratch.manager_errors(), [""; 0]);
}
