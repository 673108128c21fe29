"""The gRPC service. Its protocol and generated code are in `cluster/grpc`, where clients import them."""
