"""Keeps the wanted replicas running: scaling, replacing the failed ones, and changing their store."""
