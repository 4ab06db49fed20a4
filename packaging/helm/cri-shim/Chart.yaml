apiVersion: v2
name: cri-shim
description: Installs cri-shim on each node, between the kubelet and containerd or CRI-O
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
