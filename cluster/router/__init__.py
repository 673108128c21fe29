"""Requests in flight: admission, routing, the page index and failover."""
