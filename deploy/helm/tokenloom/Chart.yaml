apiVersion: v2
name: tokenloom
description: Text generation and transcription with exact answers and continuous batching
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0" # For gRPC probes.
