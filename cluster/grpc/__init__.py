"""The gRPC protocol, which clients import. The server's side is in `cluster/api/grpc`."""
