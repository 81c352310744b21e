# clusterctl compares versions with upstream's, so Capstan has that of the release that it stands in for.
apiVersion: clusterctl.cluster.x-k8s.io/v1alpha3
kind: Metadata
releaseSeries:
  - {major: 1, minor: 14, contract: v1beta2}
