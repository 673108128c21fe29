"""Model families, each a short file over the shared layers."""
