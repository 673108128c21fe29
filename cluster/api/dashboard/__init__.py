"""The status page, and the figures that it polls."""
