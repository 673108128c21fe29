"""Stores of bytes by key, which read into and write from memory that the caller owns."""
