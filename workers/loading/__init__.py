"""A checkpoint's files, and a rank's slices of its weights."""
