"""Structured output: compiles constraints with llguidance, in processes of their own, and computes their masks."""
