"""The router: HTTP in, text in and out, routing, launchers and metrics."""
