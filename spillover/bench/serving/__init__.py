"""`spillover bench serving`: puts a load on a running server, and reports it in the field's terms.

`workloads` makes conversations, `arrivals` says when each begins, `load` plays them through `sender` in one of the
`protocols`, and `figures` sums up the answers for `report`, `records` and `chart`.
"""
