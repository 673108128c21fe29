"""How ranks find each other, and the collectives that join their shards."""
