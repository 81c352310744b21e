# Each case is a merge patch of its kind's base. verdicts.rs describes the fields.
given:
  - {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraClusterTemplate, metadata: {name: base}, spec: {template: {spec: {}}}}
  - {apiVersion: test.cluster.x-k8s.io/v1, kind: HostedControlPlaneTemplate, metadata: {name: base}, spec: {template: {spec: {}}}}
  - {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachineTemplate, metadata: {name: base}, spec: {template: {spec: {}}}}
  - {apiVersion: test.cluster.x-k8s.io/v1, kind: BootstrapConfigTemplate, metadata: {name: base}, spec: {template: {spec: {}}}}
  - &class
    apiVersion: cluster.x-k8s.io/v1beta2
    kind: ClusterClass
    metadata: {name: class}
    spec:
      infrastructure: {templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraClusterTemplate, name: base}}
      controlPlane: {templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: HostedControlPlaneTemplate, name: base}}
      workers:
        machineDeployments:
          - class: worker
            bootstrap: {templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: BootstrapConfigTemplate, name: base}}
            infrastructure: {templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachineTemplate, name: base}}
      variables:
        - {name: size, required: true, schema: {openAPIV3Schema: {type: string, default: small, enum: [small, large]}}}
        - name: disk
          required: false
          schema:
            openAPIV3Schema:
              type: object
              properties: {gib: {type: integer, minimum: 10}, fast: {type: boolean, default: true}}
              x-kubernetes-validations: [{rule: "!has(self.gib) || self.gib != 13"}]
  - apiVersion: ipam.cluster.x-k8s.io/v1beta2
    kind: IPAddressClaim
    metadata: {name: claim}
    spec: {poolRef: &pool {apiGroup: example.com, kind: Pool, name: a}}

kinds:
  - base:
      apiVersion: cluster.x-k8s.io/v1beta2
      kind: Cluster
      spec: {paused: true, infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraCluster, name: a}}
    cases:
      - valid: {}
      - valid: {spec: {clusterNetwork: {pods: {cidrBlocks: [10.0.0.0/8, "fd00::/64"]}}}}
      - invalid: {spec: {infrastructureRef: null}}
      - invalid: {spec: {clusterNetwork: {pods: {cidrBlocks: [10.0.0.0]}}}}
      - invalid: {spec: {clusterNetwork: {services: {cidrBlocks: [10.0.0.0/33]}}}}
      - invalid: {metadata: {name: a123456789a123456789a123456789a123456789a123456789a123456789abcd}}
      - {from: {}, valid: {spec: {infrastructureRef: {name: b}}}}
      - {from: {}, invalid: {spec: {infrastructureRef: null, controlPlaneRef: {apiGroup: a.io, kind: A, name: a}}}}
      - {from: {}, invalid: {spec: {topology: {classRef: {name: class}, version: v1.34.0}}}}

  - base:
      apiVersion: cluster.x-k8s.io/v1beta2
      kind: Cluster
      spec: {paused: true, topology: {classRef: {name: class}, version: v1.34.0}}
    cases:
      - valid: {}
      - valid: {spec: {topology: {version: 1.34.0}}}
      - valid: {spec: {topology: {classRef: {name: absent}}}}
      - valid: {spec: {topology: {variables: [{name: disk, value: {gib: 20}}]}}}
      - valid: {spec: {topology: {workers: {machineDeployments: [{class: worker, name: a, variables: {overrides: [{name: disk, value: {}}]}}]}}}}
      - invalid: {spec: {topology: {version: v1.34}}}
      - invalid: {spec: {topology: {variables: [{name: size, value: huge}]}}}
      - invalid: {spec: {topology: {variables: [{name: other, value: 1}]}}}
      - invalid: {spec: {topology: {variables: [{name: disk, value: {gib: 5}}]}}}
      - invalid: {spec: {topology: {variables: [{name: disk, value: {gib: 13}}]}}}
      - invalid: {spec: {topology: {variables: [{name: disk, value: {tib: 1}}]}}}
      - invalid: {spec: {topology: {workers: {machineDeployments: [{class: other, name: a}]}}}}
      - invalid: {spec: {topology: {workers: {machinePools: [{class: worker, name: a}]}}}}
      - invalid: {spec: {topology: {workers: {machineDeployments: [{class: worker, name: a, healthCheck: {enabled: true}}]}}}}
      - invalid: {spec: {topology: {workers: {machineDeployments: [{class: worker, name: a, metadata: {labels: {"a b": c}}}]}}}}
      - invalid:
          spec:
            topology:
              workers:
                machineDeployments:
                  - {class: worker, name: a, replicas: 1, metadata: {annotations: {cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size: "1"}}}
      - invalid: {spec: {topology: {controlPlane: {healthCheck: {checks: {nodeStartupTimeoutSeconds: 60}}}}}}
      - invalid: {metadata: {annotations: {topology.cluster.x-k8s.io/upgrade-concurrency: "0"}}}
      - {from: {}, valid: {spec: {topology: {variables: [{name: size, value: large}]}}}}
      - {from: {}, invalid: {spec: {topology: null, infrastructureRef: {apiGroup: a.io, kind: A, name: a}}}}
      - {from: {spec: {topology: {classRef: {name: absent}}}}, valid: {metadata: {labels: {a: b}}}, differs: true}

  - base: *class
    cases:
      - valid: {}
      - valid: {spec: {kubernetesVersions: [v1.33.0, v1.33.4, v1.34.0]}}
      - valid: {spec: {controlPlane: {naming: {template: "{{ .cluster.name }}-cp"}}}}
      - valid:
          spec:
            patches:
              - name: a
                enabledIf: '{{ eq .size "large" }}'
                definitions:
                  - selector: &hosts {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachineTemplate, matchResources: {machineDeploymentClass: {names: ["work*"]}}}
                    jsonPatches: [{op: add, path: /spec/a/-, valueFrom: {variable: builtin.cluster.name}}]
      - invalid: {spec: {kubernetesVersions: [v1.34.0, v1.33.0]}}
      - invalid: {spec: {kubernetesVersions: [v1.32.0, v1.34.0]}}
      - invalid: {spec: {infrastructure: {templateRef: {kind: InfraCluster}}}}
      - invalid: {spec: {controlPlane: {naming: {template: "{{ .other }}"}}}}
      - invalid: {spec: {infrastructure: {naming: {template: "A_{{ .random }}"}}}}
      - invalid: {spec: {controlPlane: {healthCheck: {checks: {nodeStartupTimeoutSeconds: 60}}}}}
      - invalid: {spec: {variables: [{name: builtin, required: false, schema: {openAPIV3Schema: {type: string}}}]}}
      - invalid: {spec: {variables: [{name: a.b, required: false, schema: {openAPIV3Schema: {type: string}}}]}}
      - invalid: {spec: {variables: [{name: a, required: false, schema: {openAPIV3Schema: {type: string, default: 1}}}]}}
      - invalid: {spec: {variables: [{name: a, required: false, schema: {openAPIV3Schema: {type: array}}}]}}
      - invalid: {spec: {variables: [{name: a, required: false, schema: {openAPIV3Schema: {type: string, pattern: "("}}}]}}
      - invalid: {spec: {variables: [{name: a, required: false, schema: {openAPIV3Schema: {type: string, x-kubernetes-validations: [{rule: "self ="}]}}}]}}
      - invalid: {spec: {patches: [{name: a}]}}
      - valid: {spec: {patches: [{name: a, external: {generatePatchesExtension: b}}]}}
      - invalid: {spec: {patches: [{name: a, external: {discoverVariablesExtension: b}}]}}
      - invalid: {spec: {patches: [{name: a, definitions: [{selector: *hosts, jsonPatches: [{op: add, path: /metadata/a, value: 1}]}]}]}}
      - invalid: {spec: {patches: [{name: a, definitions: [{selector: *hosts, jsonPatches: [{op: add, path: /spec/a/1, value: 1}]}]}]}}
      - invalid: {spec: {patches: [{name: a, definitions: [{selector: *hosts, jsonPatches: [{op: replace, path: /spec/a/0, value: 1}]}]}]}}
      - invalid: {spec: {patches: [{name: a, definitions: [{selector: *hosts, jsonPatches: [{op: add, path: /spec/a}]}]}]}}
      - invalid: {spec: {patches: [{name: a, definitions: [{selector: *hosts, jsonPatches: [{op: add, path: /spec/a, valueFrom: {variable: other}}]}]}]}}
      - invalid: {spec: {patches: [{name: a, definitions: [{selector: *hosts, jsonPatches: [{op: add, path: /spec/a, valueFrom: {template: "{{ toYaml . }}"}}]}]}]}}
      - invalid:
          spec:
            patches:
              - name: a
                definitions:
                  - selector: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachineTemplate, matchResources: {controlPlane: true}}
                    jsonPatches: [{op: remove, path: /spec/a}]
      - {from: {}, valid: {spec: {workers: null, infrastructure: {templateRef: {name: other}}}}}
      - {from: {}, invalid: {spec: {infrastructure: {templateRef: {kind: OtherTemplate}}}}}
      - {from: {}, invalid: {spec: {controlPlane: {templateRef: {apiVersion: example.com/v1}}}}}

  - base:
      apiVersion: cluster.x-k8s.io/v1beta2
      kind: Machine
      spec: &machine
        clusterName: absent
        bootstrap: {dataSecretName: a}
        infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraMachineTemplate, name: base}
    cases:
      - valid: {}
      - valid: {spec: {version: 1.34.0-rc.1+a, deletion: {nodeDeletionTimeoutSeconds: 0}}}
      - valid: {metadata: {labels: {cluster.x-k8s.io/cluster-name: other}}}
      - valid: {spec: {taints: [{key: a, effect: NoSchedule, propagation: Always}]}}
      - invalid: {spec: {version: latest}}
      - invalid: {spec: {bootstrap: {dataSecretName: null}}}
      - invalid: {spec: {taints: [{key: node.kubernetes.io/a, effect: NoSchedule, propagation: Always}]}}
      - {from: {}, valid: {spec: {version: v1.34.0}}}
      - {from: {}, invalid: {spec: {clusterName: other}}}

  - base:
      apiVersion: cluster.x-k8s.io/v1beta2
      kind: MachineDeployment
      spec: {clusterName: absent, selector: {}, template: {spec: *machine}}
    cases:
      - valid: {}
      - valid: {spec: {replicas: 0, template: {spec: {version: 1.34.0}}}}
      - valid: {spec: {selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b, c: d}}}}}
      - valid: {spec: {rollout: {strategy: {type: OnDelete}}}}
      - valid: {spec: {rollout: {strategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 25%}}}}}
      - valid: &autoscaled
          metadata:
            annotations:
              cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size: "3"
              cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: "5"
      - valid: {spec: {machineNaming: {template: "{{ .cluster.name }}-{{ .random }}"}}}
      - invalid: {spec: {selector: {matchLabels: {a: b}}}}
      - invalid: {spec: {selector: {matchExpressions: [{key: a, operator: Near}]}}}
      - invalid: {spec: {template: {spec: {version: "1"}}}}
      - invalid: {spec: {template: {spec: {clusterName: other}}}}
      - invalid: {spec: {template: {spec: {bootstrap: {dataSecretName: null}}}}}
      - invalid: {spec: {template: {metadata: {annotations: {"a b": c}}}}}
      - invalid: {spec: {rollout: {strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: many}}}}}
      - invalid: {spec: {rollout: {strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 0}}}}}
      - {invalid: {spec: {rollout: {strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0%, maxUnavailable: 0}}}}}, differs: true}
      - invalid: {spec: {remediation: {maxInFlight: few}}}
      - invalid: {spec: {machineNaming: {template: "{{ .cluster.name }}"}}}
      - invalid: {metadata: {annotations: {machineset.cluster.x-k8s.io/skip-preflight-checks: Some}}}
      - {from: *autoscaled, valid: {spec: {replicas: null}}}
      - {from: {}, invalid: {spec: {clusterName: other, template: {spec: {clusterName: other}}}}}

  - base:
      apiVersion: cluster.x-k8s.io/v1beta2
      kind: MachineSet
      spec: {clusterName: absent, selector: {}, template: {spec: *machine}}
    cases:
      - valid: {}
      - valid: *autoscaled
      - valid: {spec: {deletion: {order: Oldest}, template: {spec: {version: 1.34.0}}}}
      - invalid: {spec: {selector: {matchLabels: {a: b}}}}
      - invalid: {spec: {template: {spec: {version: "1"}}}}
      - invalid: {spec: {machineNaming: {template: "A_{{ .random }}"}}}
      - {from: {}, invalid: {spec: {clusterName: other, template: {spec: {clusterName: other}}}}}

  - base:
      apiVersion: cluster.x-k8s.io/v1beta2
      kind: MachinePool
      spec: {clusterName: absent, template: {spec: *machine}}
    cases:
      - valid: {}
      - valid: *autoscaled
      - valid: {spec: {template: {spec: {version: 1.34.0}}}}
      - invalid: {spec: {template: {spec: {bootstrap: {dataSecretName: null}}}}}
      - invalid: {spec: {template: {spec: {clusterName: other}}}}
      - invalid: {spec: {template: {metadata: {labels: {a: "b c"}}}}}
      - {from: {}, invalid: {spec: {clusterName: other, template: {spec: {clusterName: other}}}}}

  - base:
      apiVersion: cluster.x-k8s.io/v1beta2
      kind: MachineHealthCheck
      spec: {clusterName: absent, selector: {matchLabels: {a: b}}}
    cases:
      - valid: {}
      - valid: {spec: {checks: {nodeStartupTimeoutSeconds: 0}, remediation: {triggerIf: {unhealthyInRange: "[1-3]"}}}}
      - invalid: {spec: {checks: {nodeStartupTimeoutSeconds: 29}}}
      - invalid: {spec: {selector: {matchLabels: null}}}
      - invalid: {spec: {selector: {matchLabels: {cluster.x-k8s.io/cluster-name: other}}}}
      - invalid: {spec: {remediation: {triggerIf: {unhealthyLessThanOrEqualTo: half}}}}
      - {from: {}, invalid: {spec: {clusterName: other}}}

  - base: {apiVersion: cluster.x-k8s.io/v1beta2, kind: MachineDrainRule, spec: {drain: {behavior: Drain}}}
    cases:
      - valid: {spec: {drain: {order: -5}}}
      - invalid: {spec: {drain: {behavior: Skip, order: 1}}}
      - invalid: {spec: {pods: [{selector: {matchLabels: {"a b": c}}}]}}

  - base:
      apiVersion: addons.cluster.x-k8s.io/v1beta2
      kind: ClusterResourceSet
      spec: {clusterSelector: {matchLabels: {a: b}}, resources: [{kind: Secret, name: a}]}
    cases:
      - valid: {}
      - invalid: {spec: {clusterSelector: {matchLabels: null}}}
      - {from: {}, valid: {spec: {resources: [{kind: ConfigMap, name: b}]}}}
      - {from: {}, invalid: {spec: {strategy: Reconcile}}}
      - {from: {}, invalid: {spec: {clusterSelector: {matchLabels: {a: c}}}}}

  - base:
      apiVersion: ipam.cluster.x-k8s.io/v1beta2
      kind: IPAddress
      spec: {claimRef: {name: claim}, poolRef: *pool, address: 192.0.2.4, prefix: 24}
    cases:
      - valid: {spec: {gateway: 192.0.2.1}}
      - valid: {spec: {address: "2001:db8::4", prefix: 64}}
      - invalid: {spec: {address: 192.0.2.400}}
      - invalid: {spec: {prefix: 33}}
      - invalid: {spec: {gateway: router}}
      - invalid: {spec: {poolRef: {name: b}}}
      - {from: {}, invalid: {spec: {prefix: 16}}}

  - base: {apiVersion: ipam.cluster.x-k8s.io/v1beta2, kind: IPAddressClaim, spec: {poolRef: *pool}}
    cases:
      - valid: {spec: {clusterName: a}}
      - {from: {}, invalid: {spec: {poolRef: {name: b}}}}

  - base: {apiVersion: runtime.cluster.x-k8s.io/v1beta2, kind: ExtensionConfig, spec: {clientConfig: {url: "https://127.0.0.1"}}}
    cases:
      - valid: {}
      - invalid: {spec: {clientConfig: {url: "http://127.0.0.1"}}}

  - base: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfig, spec: {verbosity: 1}}
    cases:
      - valid: {}
      - valid: {spec: {files: [{path: /a, content: a}], joinConfiguration: {nodeRegistration: {name: a}}}}
      - invalid: {spec: {files: [{path: /a, content: a}, {path: /a, content: b}]}}
      - invalid: {spec: {files: [{path: /a, content: a, contentFrom: {secret: {name: a, key: a}}}]}}
      - invalid: {spec: {users: [{name: a, passwd: a, passwdFrom: {secret: {name: a, key: a}}}]}}
      - invalid: {spec: {ignition: {containerLinuxConfig: {strict: true}}}}
      - invalid: {spec: {diskSetup: {partitions: [{device: /dev/a, diskLayout: [{percentage: 60}, {percentage: 50}]}]}}}
      - valid:
          spec:
            initConfiguration: {timeouts: {controlPlaneComponentHealthCheckSeconds: 1}}
            joinConfiguration: {timeouts: {controlPlaneComponentHealthCheckSeconds: 2}}
      - valid: {spec: {clusterConfiguration: {certificateValidityPeriodDays: 400, caCertificateValidityPeriodDays: 300}}}

  - base: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, spec: {template: {spec: {verbosity: 1}}}}
    cases:
      - valid: {}
      - invalid: {spec: {template: {metadata: {labels: {"a b": c}}}}}
      - invalid: {spec: {template: {spec: {files: [{path: /a, content: a}, {path: /a, content: b}]}}}}
      - {from: {}, valid: {spec: {template: {spec: {verbosity: 2}}}}}

  - base:
      apiVersion: controlplane.cluster.x-k8s.io/v1beta2
      kind: KubeadmControlPlane
      spec:
        version: v1.34.3
        machineTemplate: {spec: {infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraMachineTemplate, name: base}}}
    cases:
      - valid: {}
      - valid: {spec: {version: 1.34.3, replicas: 3, rollout: {strategy: {rollingUpdate: {maxSurge: 0}}}}}
      - valid: {spec: {machineNaming: {template: "{{ .kubeadmControlPlane.name }}-{{ .random }}"}}}
      - valid:
          spec:
            replicas: 2
            kubeadmConfigSpec: {clusterConfiguration: {etcd: {external: &external {endpoints: [a], caFile: a, certFile: a, keyFile: a}}}}
      - valid: {spec: {kubeadmConfigSpec: {clusterConfiguration: {dns: {imageTag: v1.12.0_vendor.1}}}}}
      - invalid: {spec: {replicas: 2}}
      - invalid: {spec: {replicas: 0}}
      - invalid: {spec: {version: latest}}
      - invalid: {spec: {rollout: {strategy: {rollingUpdate: {maxSurge: 0}}}}}
      - invalid: {spec: {replicas: 3, rollout: {strategy: {rollingUpdate: {maxSurge: 2}}}}}
      - invalid: {spec: {machineNaming: {template: "{{ .cluster.name }}"}}}
      - invalid: {spec: {machineTemplate: {metadata: {labels: {"a b": c}}}}}
      - invalid: {spec: {kubeadmConfigSpec: {clusterConfiguration: {dns: {imageTag: latest}}}}}
      - invalid: {spec: {kubeadmConfigSpec: {clusterConfiguration: {etcd: {local: {dataDir: /a}, external: *external}}}}}
      - invalid: {spec: {kubeadmConfigSpec: {initConfiguration: {timeouts: {controlPlaneComponentHealthCheckSeconds: 1}}}}}
      - invalid: {spec: {kubeadmConfigSpec: {clusterConfiguration: {certificateValidityPeriodDays: 400, caCertificateValidityPeriodDays: 300}}}}
      - invalid: {spec: {rollout: {before: {certificatesExpiryDays: 30}}, kubeadmConfigSpec: {clusterConfiguration: {certificateValidityPeriodDays: 30}}}}
      - {invalid: {spec: {rollout: {before: {certificatesExpiryDays: 365}}}}, differs: true}
      - {from: {}, valid: {spec: {version: v1.35.0, kubeadmConfigSpec: {verbosity: 2}}}}
      - {from: {}, valid: {spec: {version: v1.36.0}}, differs: true}
      - {from: {}, valid: {spec: {kubeadmConfigSpec: {clusterConfiguration: {certificatesDir: /a}}}}, differs: true}

  - base:
      apiVersion: controlplane.cluster.x-k8s.io/v1beta2
      kind: KubeadmControlPlaneTemplate
      spec: {template: {spec: {kubeadmConfigSpec: {verbosity: 1}}}}
    cases:
      - valid: {}
      - invalid: {spec: {template: {spec: {rollout: {strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 2}}}}}}}
      - {from: {}, valid: {spec: {template: {spec: {kubeadmConfigSpec: {format: cloud-config}}}}}}
      - {from: {}, invalid: {spec: {template: {spec: {kubeadmConfigSpec: {verbosity: 2}}}}}}

  # Through the conversion webhook.
  - base:
      apiVersion: cluster.x-k8s.io/v1beta1
      kind: MachineDeployment
      spec:
        clusterName: absent
        selector: {}
        template:
          spec:
            clusterName: absent
            bootstrap: {dataSecretName: a}
            infrastructureRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachineTemplate, name: base}
    cases:
      - valid: {spec: {minReadySeconds: 5, revisionHistoryLimit: 1, template: {spec: {nodeDrainTimeout: 90s}}}}
      - valid: {spec: {strategy: {rollingUpdate: {deletePolicy: Oldest}}}}
      - invalid: {spec: {template: {spec: {nodeDrainTimeout: soon}}}}
      - invalid: {spec: {strategy: {rollingUpdate: {maxSurge: many}}}}
