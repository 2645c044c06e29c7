"""The inverse of the error function, by the method of Giles, "Approximating the erfinv function".

With w = -log(1 - x^2), the inverse over x is a polynomial in w near 0, and in its root further out.
float32 has his coefficients, as JAX does. Those of float64 interpolate at Chebyshev's points.
"""

from __future__ import annotations

import math

import staged.numpy as snp
from staged.ir.dtypes import FLOAT64
from staged.ir.tracing import Array

#: For each piece: the w at which it ends, its centre, and its coefficients from the highest.
# fmt: off
_FLOAT32 = (
    (5.0, 2.5, (
        2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
        -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
    )),
    (math.inf, 3.0, (
        -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
        -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
    )),
)
_FLOAT64 = (
    (6.25, 3.125, (
        -1.1432233294181824e-19, -2.418672920356715e-19, 6.991155597465715e-18,
        1.476641812291675e-17, -2.5995090343069637e-16, -5.486069676515353e-17,
        8.220834275138004e-15, -3.965688511638948e-14, -9.376414064226836e-14,
        2.627147904308092e-12, -1.2914558307105394e-11, -5.412549457474785e-11,
        1.0510208133008699e-09, -4.112714341891306e-09, -2.90699951308424e-08,
        4.2347891320514186e-07, -1.365469624431113e-06, -1.388252348661449e-05,
        0.00018673420827735053, -0.0007407025341144082, -0.006033670871483562, 0.24015818242558307,
        1.6536545626831052,
    )),
    (16, 3.25, (
        2.3366424430245762e-08, 9.699783164648533e-08, -3.220185366793244e-07,
        4.069171114896489e-09, 1.5449811695358422e-06, -4.000688102323176e-06,
        2.903469166490352e-06, 1.2468841036850403e-05, -4.731288667657132e-05,
        6.82866423404495e-05, 2.4030286314333304e-05, -0.00035503779879122294,
        0.0009532894542673651, -0.0016882755334339595, 0.0024914420919798226,
        -0.0037512085083693377, 0.005370914553710202, 1.0052589676941666, 3.0838856104922208,
    )),
    (math.inf, 5, (
        -1.8549792840084278e-10, -1.2597395503102066e-10, 2.1260670141158766e-09,
        -4.245696225055051e-09, 6.633958694219503e-09, -1.4324009578947882e-08,
        2.995949524602624e-08, -6.815820463054706e-08, 2.286337716586906e-07,
        -9.928173242974274e-07, 4.526154406361679e-06, -1.968180915590375e-05,
        7.59952659031522e-05, -0.00021503011675313467, -0.00013871931781534138, 1.0103004648644738,
        4.84990640140858,
    )),
)
# fmt: on


def inverse_erf(x: Array) -> Array:
    w, found = snp.negative(snp.log1p(snp.negative(snp.square(x)))), None
    pieces = _FLOAT64 if x.dtype == FLOAT64 else _FLOAT32
    root = snp.sqrt(snp.maximum(w, 1))  # Its slope is infinite at 0, where it is not used.
    for at, (end, centre, (total, *coefficients)) in reversed(list(enumerate(pieces))):
        offset = snp.subtract(root if at else w, centre)
        for coefficient in coefficients:
            total = snp.add(snp.multiply(total, offset), coefficient)
        found = total if found is None else snp.where(snp.less(w, end), total, found)
    return snp.multiply(snp.where(snp.isinf(w), w, found), x)
