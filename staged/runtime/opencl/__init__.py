"""Runs programs on OpenCL 1.2 devices, through pyopencl."""
