"""Version 1 of the protocol: inference.proto, and the code that `make proto` generates from it."""
