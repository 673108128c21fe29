"""What every HTTP route shares: connections, the gate, request bodies, errors and server-sent events."""
