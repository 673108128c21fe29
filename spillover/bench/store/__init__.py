"""`spillover bench store`: the speed of a store, and the tuning that suits it."""
