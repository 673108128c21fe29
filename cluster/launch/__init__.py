"""Where replicas run: as child processes, or as Ray actors."""
