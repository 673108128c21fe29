"""The scheduler's side of the store: which one is attached, and what to fetch and put."""
