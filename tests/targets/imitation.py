"""Makes any driver take the liberties that Vulkan allows, and that GPUs do take."""

import math

from staged.ir import dtypes
from staged.ir.dtypes import FLOAT16, UINT32
from staged.lower.legalising.replay import Replay
from staged.lower.loops import Opcode
from staged.lower.numerics.bits import bits, magnitude
from staged.lower.spirv.emit import ShaderWriter


def imitate(monkeypatch):
    real = ShaderWriter.__init__

    def write(writer, function, profile):
        real(writer, _Liberties(function, not profile.float16_controls).run(), profile)

    monkeypatch.setattr(ShaderWriter, "__init__", write)


class _Liberties(Replay):
    """Divides by a reciprocal, and takes roots that are an ulp low.

    Unless the shader may ask otherwise, conversions flush float16's subnormals, as on Adreno, and
    make NaN of what is too large, as on SwiftShader.
    """

    def __init__(self, function, is_careless):
        super().__init__(function, {})
        self._is_careless = is_careless

    def _widened(self, x):
        return (magnitude(x) < 2.0**-14).select(x * 0, x) if self._is_careless else x

    def _narrowed(self, x):
        return (magnitude(x) > 65504).select(math.nan, self._widened(x)) if self._is_careless else x

    def op(self, op):
        if not any(dtypes.is_float(x.dtype) for x in (op.result, *op.args)):
            return super().op(op)
        args = [self.value(arg) for arg in op.args]
        if op.code is Opcode.DIV and dtypes.is_float(op.result.dtype):
            return (args[0] * (args[1].like(1) / args[1]),)
        if op.code in (Opcode.PACK_HALVES, Opcode.ROUND_HALF):
            return (self.builder.emit_here(op.code, op.result, self._narrowed(*args)),)
        (result,) = super().op(op)
        if op.code is Opcode.SQRT and bits(result).dtype == UINT32:
            is_plain = (result > 0) & (result < math.inf)
            return (is_plain.select((bits(result) - 1).bitcast(result.dtype), result),)
        return (self._widened(result) if op.code is Opcode.UNPACK_HALVES else result,)

    def load(self, load):
        (result,) = super().load(load)
        return (self._widened(result) if load.address.memory.dtype == FLOAT16 else result,)
