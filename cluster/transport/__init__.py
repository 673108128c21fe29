"""The wire between routers and replicas, and both ends of a replica's socket."""
