use super::*;

const NO_CLASS: &str = "warning spec.topology.classRef: ClusterClass team/a does not exist";
const TOPOLOGY: &str = "metadata.namespace: team, spec.topology: {classRef: {name: a}, version: 1.34.3}";

#[test]
fn a_new_cluster_needs_a_part_a_short_name_and_sound_networks() {
    assert_creations(
        "Cluster",
        &[
            ("", &[]),
            ("spec.controlPlaneRef: null", &[]),
            ("spec: {paused: true}", &["spec: set infrastructureRef"]),
            (&format!("metadata.name: {}", "a".repeat(63)), &[]),
            (&format!("metadata.name: {}", "a".repeat(64)), &["metadata.name: a Cluster's name must fit"]),
            ("spec.clusterNetwork.pods.cidrBlocks: [10.0.0.1/8, 'fd00::/128', 0.0.0.0/0]", &[]),
            (
                "spec.clusterNetwork.pods.cidrBlocks: [10.0.0.0, 10.0.0.0/33, 10.0.0.0/+8, 010.0.0.0/8],
                 spec.clusterNetwork.services.cidrBlocks: [10.0.0.0/8, '::/129']",
                &[
                    r#"spec.clusterNetwork.pods.cidrBlocks[0]: "10.0.0.0" is not a CIDR block: write"#,
                    "spec.clusterNetwork.pods.cidrBlocks[1]",
                    "spec.clusterNetwork.pods.cidrBlocks[2]",
                    "spec.clusterNetwork.pods.cidrBlocks[3]",
                    "spec.clusterNetwork.services.cidrBlocks[1]",
                ],
            ),
            (TOPOLOGY, &[NO_CLASS]),
        ],
    );
}

#[test]
fn a_cluster_keeps_its_parts_and_one_with_a_topology_stays_editable() {
    assert_updates(
        "Cluster",
        &[
            ("spec.controlPlaneRef: null", "spec.controlPlaneRef: REF", &[]),
            ("", "spec.controlPlaneRef.name: b", &[]),
            ("", "spec.controlPlaneRef: null", &["spec.controlPlaneRef: cannot be removed"]),
            ("", "spec.infrastructureRef: null", &["spec.infrastructureRef: cannot be removed"]),
            (
                "",
                TOPOLOGY,
                &["spec.topology: cannot be added", "spec.topology.classRef: ClusterClass team/a"],
            ),
            (TOPOLOGY, "spec.paused: true", &[]),
            (TOPOLOGY, "spec.topology.version: v1.35.0", &[NO_CLASS]),
            (TOPOLOGY, "spec.topology.version: new", &["spec.topology.version", NO_CLASS]),
            (TOPOLOGY, "spec.topology: null", &["spec.topology: cannot be removed"]),
        ],
    );
}

#[test]
fn a_stored_fault_may_move_within_its_list_but_not_change_or_multiply() {
    let blocks = |list: &str| format!("spec.clusterNetwork.pods.cidrBlocks: [{list}]");
    assert_updates(
        "Cluster",
        &[
            (&blocks("bad"), &blocks("10.0.0.0/8, bad"), &[]),
            (&blocks("bad"), &blocks("worse"), &["spec.clusterNetwork.pods.cidrBlocks[0]"]),
            (&blocks("bad"), &blocks("bad, bad"), &["spec.clusterNetwork.pods.cidrBlocks[1]"]),
            (
                &blocks("bad"),
                "spec.clusterNetwork: {services: {cidrBlocks: [bad]}}",
                &["spec.clusterNetwork.services.cidrBlocks[0]"],
            ),
        ],
    );
}
