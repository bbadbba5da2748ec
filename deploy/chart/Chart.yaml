apiVersion: v2
name: tokenwire
description: tokenwire gateways in front of vLLM engines
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
