apiVersion: v2
name: geminga
description: A message broker that speaks Apache Pulsar's protocol
type: application
version: 0.1.0
appVersion: 0.1.0
# The first with the `sleep` action of a preStop hook.
kubeVersion: ">=1.30.0-0"
