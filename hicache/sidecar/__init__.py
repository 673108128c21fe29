"""The process that talks to the store for a rank: keys, checksums, encryption and erasure."""
