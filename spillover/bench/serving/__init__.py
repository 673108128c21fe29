"""`spillover bench serving`: puts a load on a running server, and reports throughput, latency and cache hits.

`traffic` makes conversations and schedules them, `load` plays them through `sender` in one of the `protocols`, and
`figures` sums up the results for `report`, `records` and `chart`.
"""
