apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: demo}
spec:
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: AWSManagedCluster, name: demo}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: AWSManagedControlPlane, name: demo}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: AWSManagedCluster
metadata: {name: demo}
spec: {}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: AWSManagedControlPlane
metadata: {name: demo}
spec:
  eksClusterName: demo
  region: $REGION
  version: v1.34.0
  roleName: control-plane
  sshKeyName: ""
  vpcCni: {disable: true}
  network:
    vpc: {id: $VPC}
    subnets: [{id: $SUBNET_1}, {id: $SUBNET_2}]
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata: {name: workers}
spec:
  clusterName: demo
  replicas: 1
  selector: {}
  template:
    spec:
      clusterName: demo
      version: v1.34.3
      bootstrap:
        configRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: EKSConfigTemplate, name: workers}
      infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: AWSMachineTemplate, name: small}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: EKSConfigTemplate
metadata: {name: workers}
spec:
  template: {}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: EKSConfig
metadata: {name: shared}
spec: {}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: AWSMachineTemplate
metadata: {name: small}
spec:
  template:
    spec: {instanceType: t3.small, ami: {id: $IMAGE}, iamInstanceProfile: nodes}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: AWSMachineTemplate
metadata: {name: large}
spec:
  template:
    spec: {instanceType: t3.large, ami: {id: $IMAGE}, iamInstanceProfile: nodes}
---
# Each pool has one subnet, because moto cannot read the provider's list of several.
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachinePool
metadata: {name: pool-a}
spec:
  clusterName: demo
  replicas: 1
  template:
    spec:
      clusterName: demo
      version: v1.34.3
      bootstrap:
        configRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: EKSConfig, name: shared}
      infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: AWSMachinePool, name: pool-a}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: AWSMachinePool
metadata: {name: pool-a}
spec:
  minSize: 1
  maxSize: 2
  subnets: [{id: $SUBNET_1}]
  awsLaunchTemplate: {instanceType: t3.small, ami: {id: $IMAGE}, iamInstanceProfile: nodes}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachinePool
metadata: {name: pool-b}
spec:
  clusterName: demo
  replicas: 1
  template:
    spec:
      clusterName: demo
      version: v1.34.3
      bootstrap:
        configRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: EKSConfig, name: shared}
      infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: AWSMachinePool, name: pool-b}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: AWSMachinePool
metadata: {name: pool-b}
spec:
  minSize: 1
  maxSize: 2
  subnets: [{id: $SUBNET_1}]
  awsLaunchTemplate: {instanceType: t3.small, ami: {id: $IMAGE}, iamInstanceProfile: nodes}
