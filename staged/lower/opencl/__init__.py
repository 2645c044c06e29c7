"""The emitter of OpenCL C 1.2."""
