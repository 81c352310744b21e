apiVersion: test.cluster.x-k8s.io/v1
kind: InfraCluster
metadata: {name: demo}
spec:
  controlPlaneEndpoint: {host: $ENDPOINT, port: 6443}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraMachineTemplate
metadata: {name: demo}
spec: {template: {spec: {size: small}}}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: $KIND
metadata: {name: demo}
spec:
  version: $VERSION
  machineTemplate:
    spec:
      infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraMachineTemplate, name: demo}
  kubeadmConfigSpec:
    clusterConfiguration:
      encryptionAlgorithm: ECDSA-P256
      etcd:
        local:
          # As etcd recommends. Its client port then serves only gRPC.
          extraArgs: [{name: listen-client-http-urls, value: "https://127.0.0.1:2382"}]
    initConfiguration:
      # There is no image of it.
      skipPhases: [addon/coredns]
      nodeRegistration: &node
        name: "{{ ds.meta_data.local_hostname }}"
        # It looks for the kernel's configuration and for cgroups, which are the host's.
        ignorePreflightErrors: [SystemVerification]
        kubeletExtraArgs:
        - {name: provider-id, value: "nodes://{{ ds.meta_data.local_hostname }}"}
    joinConfiguration:
      nodeRegistration: *node
    files:
    - path: /etc/kube-proxy.yaml
      content: |
        ---
        apiVersion: kubeproxy.config.k8s.io/v1alpha1
        kind: KubeProxyConfiguration
        mode: nftables
        # A user namespace cannot set these.
        conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
    preKubeadmCommands:
    - "[ ! -e /run/kubeadm/kubeadm.yaml ] || cat /etc/kube-proxy.yaml >>/run/kubeadm/kubeadm.yaml"
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: demo}
spec:
  paused: $PAUSED
  clusterNetwork:
    pods: {cidrBlocks: [10.244.0.0/16]}
  infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraCluster, name: demo}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: $KIND, name: demo}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata: {name: workers}
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          ignorePreflightErrors: [SystemVerification]
          kubeletExtraArgs:
          - {name: provider-id, value: "nodes://{{ ds.meta_data.local_hostname }}"}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata: {name: workers}
spec:
  clusterName: demo
  selector: {}
  template:
    spec:
      clusterName: demo
      version: $VERSION
      bootstrap:
        configRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: KubeadmConfigTemplate, name: workers}
      infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraMachineTemplate, name: demo}
