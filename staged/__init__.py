"""staged: a tracing compiler for array programs, with mixed precision, for CPUs, GPUs and DSPs.

The public interface is what `__all__` lists here and in the modules that it names. Every other
module is internal.
"""

from staged import debug, errors, models, nn, numpy, onnx, random, stages
from staged.jit.function import compile, mixed_precision
from staged.jit.placing import device_put
from staged.jit.platforms import devices
from staged.precision.policy import Policy
from staged.precision.scopes import full_precision, named_scope
from staged.pytrees.frozen import freeze
from staged.runtime.device_array import DeviceArray
from staged.targets.target import Target
from staged.tools.calibration import calibrate
from staged.tools.exporting import export
from staged.tools.profiling import profile
from staged.tools.report import precision_report
from staged.transforms.autodiff import grad, jvp, stop_gradient, value_and_grad, vjp
from staged.transforms.batching import vmap
from staged.transforms.control_flow import cond, fori_loop, scan, switch, while_loop
from staged.transforms.custom import checkpoint, custom_jvp, custom_vjp
from staged.transforms.jacobians import hessian, jacfwd, jacrev
from staged.transforms.prefixes import associative_scan

__version__ = "0.1.0"

__all__ = [
    "DeviceArray",
    "Policy",
    "Target",
    "associative_scan",
    "calibrate",
    "checkpoint",
    "compile",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "debug",
    "device_put",
    "devices",
    "errors",
    "export",
    "fori_loop",
    "freeze",
    "full_precision",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "mixed_precision",
    "models",
    "named_scope",
    "nn",
    "numpy",
    "onnx",
    "precision_report",
    "profile",
    "random",
    "scan",
    "stages",
    "stop_gradient",
    "switch",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
