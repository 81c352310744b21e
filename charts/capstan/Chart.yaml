apiVersion: v2
name: capstan
description: A Kubernetes operator that manages fleets of clusters through Cluster API's resources
type: application
version: 0.1.0
appVersion: 0.1.0
# The first with the preStop action `sleep` on by default.
kubeVersion: ">=1.30.0-0"
keywords: [kubernetes, cluster-api, operator]
