"""The replicas that should be running: their number, their replacement and their store."""
