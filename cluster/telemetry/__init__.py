"""What a router reports: metrics, the request log and traces."""
