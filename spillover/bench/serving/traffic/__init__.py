"""The conversations of a run, and when each begins."""
