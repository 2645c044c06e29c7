"""The ops that ONNX Runtime's optimiser and quantiser write, in their domain `com.microsoft`."""

from staged.onnx._ops.contributed import attention, blocks, fused, quantised  # noqa: F401
