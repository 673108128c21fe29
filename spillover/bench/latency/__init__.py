"""`spillover bench latency`: one batch, with no server and no cache."""
