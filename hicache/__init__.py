"""The tiered KV cache: page names, the radix tree, the pools, and transfers between tiers."""
