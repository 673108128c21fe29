"""`spillover plan`: replays a trace through the real routing, scheduler and cache, with ranks that hold no KV."""
