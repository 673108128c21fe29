"""The Nemotron families."""
