"""The HTTP and gRPC APIs. Each translates its requests for the one `Service`, and writes its own replies."""
