"""What a replica does next. Pure: no torch, threads or clock."""
