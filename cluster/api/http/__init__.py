"""What every HTTP route shares: connections, the gate, request bodies, responses and errors."""
