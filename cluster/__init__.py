"""The server around the replicas: APIs, preprocessing, routing, the fleet, launchers and telemetry."""
