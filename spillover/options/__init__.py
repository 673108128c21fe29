"""The options, and how they are read from flags, config files and `Engine`'s keywords."""
