"""`spillover bench`: measurements, each beside what this machine could do at best."""
