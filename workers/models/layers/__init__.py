"""The layers that model families share, each holding one rank's shard."""
