"""A replica: its scheduler, and the ranks that run the model."""
