"""What each of our processes needs: children that end with it, a channel to them, and garbage collection."""
