"""The operator's routes, and the probes that load balancers and Prometheus poll."""
