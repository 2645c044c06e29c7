"""The relative L2 error within which a bundled model counts as right, in each precision."""

BOUNDS = {"float32": 5e-5, "float16": 5e-3, "bfloat16": 3e-2}
