apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: Metal3ClusterTemplate
metadata: {name: metal}
spec:
  template:
    spec:
      controlPlaneEndpoint: {host: $HOST, port: $PORT}
      cloudProviderEnabled: false
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: RKE2ControlPlaneTemplate
metadata: {name: metal}
spec:
  template:
    spec:
      gzipUserData: false
      serverConfig:
        externalDatastoreSecret: {name: datastore, namespace: $NAMESPACE}
      rolloutStrategy:
        type: RollingUpdate
        rollingUpdate: {maxSurge: 0}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata: {name: metal}
spec:
  infrastructure:
    templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: Metal3ClusterTemplate, name: metal}
  controlPlane:
    templateRef: {apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: RKE2ControlPlaneTemplate, name: metal}
    machineInfrastructure:
      templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: Metal3MachineTemplate, name: servers}
    healthCheck:
      checks:
        unhealthyNodeConditions: [{type: Ready, status: "False", timeoutSeconds: 300}]
  workers:
    machineDeployments:
      - class: agents
        bootstrap:
          templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: RKE2ConfigTemplate, name: agents}
        infrastructure:
          templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: Metal3MachineTemplate, name: agents}
        rollout:
          strategy:
            type: RollingUpdate
            rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: demo}
spec:
  clusterNetwork:
    pods: {cidrBlocks: [10.42.0.0/16]}
    services: {cidrBlocks: [10.43.0.0/16]}
  topology:
    classRef: {name: metal}
    version: $VERSION
    controlPlane: {replicas: 3}
    workers:
      machineDeployments: [{class: agents, name: agents, replicas: 1}]
