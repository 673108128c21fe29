"""Storage backends: key-value stores that read into, and write from, memory that the caller owns."""
