"""Caches windows and states: where their parts are, how a lease makes them, and how it finds them."""
