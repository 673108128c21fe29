"""Spillover: LLM serving with a KV cache that spills to host memory and a shared store."""
