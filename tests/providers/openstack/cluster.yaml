apiVersion: v1
kind: Secret
metadata: {name: clouds}
stringData:
  clouds.yaml: |
    clouds:
      simulated:
        auth: {auth_url: "$AUTH_URL", username: test, password: test, project_id: demo, user_domain_name: Default}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: OpenStackClusterTemplate
metadata: {name: openstack}
spec:
  template:
    spec:
      identityRef: {name: clouds, cloudName: simulated}
      network: {id: $NETWORK}
      enableExternalNetwork: false
      apiServer: {enableFloatingIP: false, fixedIP: $HOST, port: $PORT}
      bastion:
        enabled: true
        spec: {flavor: {id: small}, image: {id: $IMAGE}}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: OpenStackMachineTemplate
metadata: {name: openstack}
spec:
  template:
    spec: {flavor: {id: small}, image: {id: $IMAGE}}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata: {name: openstack}
spec:
  template:
    spec:
      kubeadmConfigSpec:
        initConfiguration:
          nodeRegistration: {name: "{{ local_hostname }}"}
        joinConfiguration:
          nodeRegistration: {name: "{{ local_hostname }}"}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata: {name: openstack}
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration: {name: "{{ local_hostname }}"}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata: {name: openstack}
spec:
  infrastructure:
    templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: OpenStackClusterTemplate, name: openstack}
  controlPlane:
    templateRef: {apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: KubeadmControlPlaneTemplate, name: openstack}
    machineInfrastructure:
      templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: OpenStackMachineTemplate, name: openstack}
  workers:
    machineDeployments:
      - class: worker
        bootstrap:
          templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: openstack}
        infrastructure:
          templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: OpenStackMachineTemplate, name: openstack}
  variables:
    - name: image
      required: true
      schema: {openAPIV3Schema: {type: string}}
  patches:
    - name: image
      definitions:
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
            kind: OpenStackMachineTemplate
            matchResources: {controlPlane: true, machineDeploymentClass: {names: [worker]}}
          jsonPatches:
            - {op: replace, path: /spec/template/spec/image/id, valueFrom: {variable: image}}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: demo}
spec:
  topology:
    classRef: {name: openstack}
    version: v1.34.3
    controlPlane: {replicas: 1}
    workers:
      machineDeployments:
        - {class: worker, name: workers, replicas: 2}
    variables:
      - {name: image, value: $IMAGE}
