"""The Triton kernels, under each device's traits."""
