"""`spillover bench kernels`: each kernel beside the measured limit of its device."""
