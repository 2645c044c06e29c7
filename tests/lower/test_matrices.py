"""bfloat16 products at the edges of AMX's matrices. Without AMX, they run in vectors."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.support import host
from tests.harness import (
    assert_same,
    check,
    given_on_target,
    interpreted,
    normal,
    on,
    on_linux,
    run_python,
    small_integers,
)

_AVX512 = Target.cpu(features="avx512")
AMX = replace(_AVX512, features=(*_AVX512.features, "avx512bf16", "amx-tile", "amx-bf16"))
on_processors = on("cpu", "tiny-caches", "no-amx")
ROWS = st.sampled_from([1, 15, 16, 17, 31, 32, 33, 48, 49, 97, 130])
DEPTHS = st.sampled_from([30, 32, 34, 62, 64, 96, 510, 512, 514, 1030])
COLUMNS = st.sampled_from([4, 15, 16, 17, 32, 33, 70])


def _layer(w, x):
    return nn.relu(x @ w + w[0])


@on_processors
@given_on_target(ROWS, DEPTHS, COLUMNS, st.booleans())
def test_a_product(target, rows, depth, columns, is_frozen):
    w, x = small_integers(depth, columns), small_integers(rows, depth)
    check(_layer, staged.freeze(w) if is_frozen else w, x, target=target, precision="bfloat16")


@on_processors
@given_on_target(st.sampled_from([4, 18, 32, 48, 130]), COLUMNS, st.integers(1, 2), share=0.5)
def test_a_convolution(target, channels, features, stride):
    def f(w, x):
        return nn.conv(x, w, stride=stride, padding=1, groups=2)

    w, x = small_integers(2 * features, channels, 3, 2), small_integers(2, 2 * channels, 5, 7)
    check(f, staged.freeze(w), x, target=target, precision="bfloat16")


def test_rows_that_vary():
    f = staged.compile(_layer, precision="bfloat16", shapes={"x": "rows, _"})
    w = staged.freeze(small_integers(550, 40))
    for x in (small_integers(rows, 550) for rows in (49, 1, 16, 17, 32, 33, 48, 200)):
        assert_same(f(w, x), interpreted(_layer, w, x, precision="bfloat16"))


@pytest.mark.parametrize(("keys", "window"), [(130, None), (294, (40, 0))])
def test_attention_within_its_band(keys, window):
    def f(q, k, v):
        return nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=window)

    q, k, v = (normal(1, keys, 2, 34, seed=seed) for seed in range(3))
    check(f, q, k, v, target="cpu", precision="bfloat16", tolerance=2**-6, terms=1)


def test_an_infinity_reaches_only_its_own_row_or_column():
    w, x = np.ones((70, 35), np.float32), np.ones((37, 70), np.float32)
    w[69, 15] = w[0, 32] = x[4, 0] = x[36, 69] = np.inf
    f = staged.compile(snp.matmul, precision="bfloat16")
    assert_same(f(x, staged.freeze(w)), x @ w)


@pytest.mark.parametrize("rows", [3, 45])
def test_no_matrix_is_spilled(rows):
    f = staged.compile(_layer, target=AMX, precision="bfloat16")
    text = f.lower(staged.freeze(normal(1030, 70)), normal(rows, 1030)).as_text("assembly")
    assert text.count("tdpbf16ps") == text.count("tilestored") == (2 if rows == 3 else 4 + 2)
    assert text.count("ldtilecfg") == 1


def test_an_export_has_no_matrices(tmp_path):
    f = staged.compile(_layer, target=AMX, precision="bfloat16")
    exported = staged.export(
        f, staged.freeze(normal(64, 32)), normal(32, 64), path=tmp_path / "a.o"
    )
    assert "amx" not in exported.manifest.read_text()
    assert b"\xc4\xe2\x78\x49\xc0" not in exported.library.read_bytes()  # tilerelease


@pytest.mark.skipif(host.processor()[0] != "x86_64", reason="Only x86-64 has AMX.")
@on_linux
def test_a_system_that_refuses_amx_gets_vectors():
    done = run_python("""
        import numpy as np
        import staged
        from staged.support.host import linux

        linux._REQUEST_AMX = (*linux._REQUEST_AMX[:2], 63)  # No such feature.
        w = staged.freeze(np.ones((64, 32), "f"))
        f = staged.compile(staged.numpy.matmul, precision="bfloat16")
        print(f(np.ones((32, 64), "f"), w).min(), staged.Target.cpu().has_matrices)
    """)
    assert done.stdout.split() == ["64.0", "False"], done.stderr
