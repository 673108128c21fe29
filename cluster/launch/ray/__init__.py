"""Runs a deployment as Ray actors. Ray places and watches processes; no token passes through it."""
