//! Many clusters at once: none delays another, and none leaves anything behind.

use std::collections::BTreeSet;

use serde_json::json;

use super::metric;
use super::proxy::{Fault, Proxy};
use crate::support::fixtures::apply_cluster;
use crate::support::{Test, eventually};

#[derive(Debug)]
struct Footprint {
    tasks: f64,
    descriptors: f64,
    series: BTreeSet<String>,
}

impl Footprint {
    fn of(test: &Test) -> Self {
        let metrics = test.manager.get("/metrics").unwrap();
        let samples = metrics.lines().filter(|line| !line.starts_with('#'));
        Self {
            tasks: metric(test, "capstan_tasks"),
            descriptors: metric(test, "process_open_fds"),
            series: samples.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()).collect(),
        }
    }

    fn is_back_to(&self, start: &Self) -> Result<(), String> {
        // These count by status code and by outcome, which are fixed sets. A lost race may be the first of its kind.
        const TALLIES: [&str; 3] =
            ["rest_client_requests_total", "capstan_writes_total", "capstan_waits_total"];
        let new_series = self.series.difference(&start.series);
        let left: Vec<_> =
            new_series.filter(|name| !TALLIES.iter().any(|tally| name.starts_with(tally))).collect();
        let is_back = self.tasks <= start.tasks && self.descriptors <= start.descriptors && left.is_empty();
        is_back.then_some(()).ok_or_else(|| format!("{self} to fall to {start}, and {left:?} to go"))
    }
}

impl std::fmt::Display for Footprint {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} tasks, {} descriptors, {} series", self.tasks, self.descriptors, self.series.len())
    }
}

/// Every other cluster hangs when it is deleted. Returns the manager's footprint with all of them connected.
fn create_and_delete(test: &Test, count: usize) -> Footprint {
    let (proxies, kubeconfig) = ([Proxy::start(test), Proxy::start(test)], test.kubeconfig("workload"));
    let names: Vec<String> = (0..count).map(|number| format!("c{number}")).collect();
    for (name, proxy) in names.iter().zip(proxies.iter().cycle()) {
        test.write_kubeconfig(name, &proxy.route(&kubeconfig));
        apply_cluster(test, name, json!({"paused": false}));
    }
    for name in &names {
        test.wait_condition(&format!("Cluster/{name}"), "RemoteConnectionProbe", "True");
    }
    let peak = Footprint::of(test);
    proxies[1].fail(Fault::HangInHandshake);
    names.iter().for_each(|name| test.delete(&format!("Cluster/{name}")));
    test.wait_count("Cluster", 0);
    names.iter().for_each(|name| test.delete(&format!("Secret/{name}-kubeconfig")));
    eventually(|| match proxies.each_ref().map(|proxy| proxy.connections(&[])) {
        [0, 0] => Ok(()),
        open => Err(format!("{open:?} connections to close")),
    });
    peak
}

fn assert_nothing_is_left_of(count: usize) {
    let mut test = Test::prepare("cluster", &[]);
    let to_management = Proxy::for_manager(&test);
    test.manager.start();
    // The manager keeps idle connections to the management cluster for minutes, however many clusters there are.
    let at_rest = || {
        test.settle();
        to_management.close(|request| !request.contains("watch=true"));
        test.settle();
        Footprint::of(&test)
    };
    // The first clusters start the watches that all share.
    create_and_delete(&test, 2);
    let start = at_rest();
    let peak = create_and_delete(&test, count);
    assert!(peak.tasks > start.tasks && peak.descriptors > start.descriptors);
    assert!(peak.series.iter().any(|name| name.contains(r#"cluster_name="c0""#)));
    let end = eventually(|| {
        let end = at_rest();
        end.is_back_to(&start).map(|()| end)
    });
    println!("Before: {start}. With {count} clusters: {peak}. After: {end}.");
    test.finish();
}

#[test]
fn deleted_clusters_leave_no_task_socket_or_series() {
    assert_nothing_is_left_of(6);
}

mod long {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::support::provider::reference;

    const CLUSTERS: usize = 50;
    const MACHINES_EACH: usize = 2;

    #[test]
    #[ignore = "takes minutes"]
    fn two_hundred_deleted_clusters_leave_no_task_socket_or_series() {
        assert_nothing_is_left_of(200);
    }

    /// Returns the Machine's name and its Node.
    fn add_machine(test: &Test, cluster: &str, number: usize) -> (String, String) {
        let name = format!("{cluster}-{number}");
        let host = format!("InfraMachine/{name}");
        test.provide(&host, json!({"providerID": test.provider_id(&name)}));
        test.provision(&host);
        let node = test.add_node(&name);
        test.apply(json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": {"name": name},
            "spec": {"clusterName": cluster, "bootstrap": {"dataSecretName": "data"}, "infrastructureRef": reference(&host)},
        }));
        (name, node)
    }

    #[test]
    #[ignore = "takes minutes"]
    fn half_of_fifty_clusters_converge_while_the_other_half_hang() {
        // Fewer workers than there are Machines in the clusters that hang.
        let mut test = Test::prepare("cluster,machine", &["--machine-concurrency=10"]);
        let (steady, shaky, kubeconfig) =
            (Proxy::start(&test), Proxy::start(&test), test.kubeconfig("workload"));
        let (mut healthy, mut others) = (Vec::new(), Vec::new());
        for number in 0..CLUSTERS {
            let name = format!("c{number}");
            let (proxy, machines) =
                if number % 2 == 0 { (&steady, &mut healthy) } else { (&shaky, &mut others) };
            test.write_kubeconfig(&name, &proxy.route(&kubeconfig));
            apply_cluster(&test, &name, json!({"paused": false}));
            machines.extend((0..MACHINES_EACH).map(|number| add_machine(&test, &name, number)));
        }
        test.manager.start();
        for (name, _) in healthy.iter().chain(&others) {
            test.wait_condition(&format!("Machine/{name}"), "NodeReady", "True");
        }

        let label = |machines: &[(String, String)], value: &str| {
            let labels = json!({"metadata": {"labels": {"node-role.kubernetes.io/round": value}}});
            machines.iter().for_each(|(name, _)| _ = test.patch(&format!("Machine/{name}"), labels.clone()));
        };
        let await_label = |machines: &[(String, String)], value: &str| {
            for (_, node) in machines {
                test.wait_field(node, "/metadata/labels/node-role.kubernetes.io~1round", value);
            }
        };
        let mut times: [Vec<Duration>; 2] = Default::default();
        for round in 0..10 {
            let (value, is_hanging) = (round.to_string(), round % 2 == 1);
            test.settle();
            if is_hanging {
                shaky.fail(Fault::Drop);
                label(&others, &value);
            }
            let start = Instant::now();
            label(&healthy, &value);
            await_label(&healthy, &value);
            times[usize::from(is_hanging)].push(start.elapsed());
            if is_hanging {
                shaky.heal();
                await_label(&others, &value);
            }
        }
        times.iter_mut().for_each(|times| times.sort());
        let ratio = times[1][2].as_secs_f64() / times[0][2].as_secs_f64();
        println!(
            "With none hanging: {:.2?}. With 25: {:.2?}. Ratio of the medians: {ratio:.2}",
            times[0], times[1]
        );
        test.finish();
    }
}
