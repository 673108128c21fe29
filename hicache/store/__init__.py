"""The scheduler's side of the store: what to fetch and put."""
