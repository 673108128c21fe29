"""One rank: it runs the scheduler's step plans on its shard of the model."""
