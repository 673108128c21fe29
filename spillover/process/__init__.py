"""Process plumbing: child processes, channels between processes, logging and garbage collection."""
