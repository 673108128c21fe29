"""Caches windows and states: how a lease makes their checkpoints, and how it finds them."""
