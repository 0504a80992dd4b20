#!/bin/sh
# Calls a gateway with grpcurl, which learns the messages from the gateway itself.
# Usage: calls.sh [HOST:PORT]
set -eu

address=${1:-127.0.0.1:50051}
service=tokenloom.v1.GenerationService

grpcurl -plaintext "$address" grpc.health.v1.Health/Check

grpcurl -plaintext "$address" $service/ListModels

grpcurl -plaintext -d '{"text": "Music has been", "max_new_tokens": 8}' \
    "$address" $service/Generate

# Each message holds only what is new, and the last has the usage.
grpcurl -plaintext -d '{"text": "Music has been", "max_new_tokens": 8, "top_p": 0.9, "seed": 1}' \
    "$address" $service/GenerateStream

grpcurl -plaintext -d '{"context": "The capital of France is", "texts": [" Paris", " Rome"]}' \
    "$address" $service/Score

# Many requests on one stream. Every reply carries the id of its request.
grpcurl -plaintext -d @ "$address" $service/Exchange <<'JSON'
{"id": "one", "generate": {"text": "One day", "max_new_tokens": 4}}
{"id": "two", "generate": {"text": "Two days", "max_new_tokens": 4}}
JSON
