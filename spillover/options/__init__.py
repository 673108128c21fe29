"""Every option, and how flags, config files and keywords give it."""
