"""The radix tree, and the device and host pools under it. Pure: pages are ids here."""
