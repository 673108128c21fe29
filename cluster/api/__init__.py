"""The HTTP routes. Each is a thin translation to the service behind it."""
