"""Paged attention and the KV write."""
