"""What is slow to import is imported when it is first needed."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.harness import BFLOAT16, run_python

_START = """
import sys
import numpy as np
import staged

x = np.float32([[1, 1 + 2**-9]] * 2)
product = lambda x: x @ x.T
"""


def _printed(program, *arguments, **environment):
    done = run_python(_START + program, *arguments, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_float16_call_imports_nothing_that_it_does_not_need():
    program = "staged.compile(product, precision='float16')(x); print(*sys.modules)"
    assert not {"ml_dtypes", "onnx", "vulkan", "huggingface_hub"} & set(_printed(program).split())


@pytest.mark.parametrize(
    "expression",
    [
        "staged.compile(product, precision='bfloat16')(x)",
        "staged.compile(lambda x: product(x.astype('bfloat16')))(x)",
        "staged.compile(product)(x.astype(__import__('ml_dtypes').bfloat16))",
        "product(x.astype(staged.numpy.bfloat16))",
    ],
    ids=["precision", "name", "argument", "attribute"],
)
def test_any_first_mention_of_bfloat16_works(expression):
    assert _printed(f"print(float(({expression})[0, 0]))") == "2.0"


def test_bfloat16_code_from_disk_is_the_first_mention(tmp_path):
    program = """
f = staged.compile(product, precision="bfloat16")
print(f(x)[0, 0], f.cache_info().disk_hits)
"""
    assert [_printed(program, STAGED_CACHE_DIR=str(tmp_path)) for _ in "ab"] == ["2.0 0", "2.0 1"]


def test_a_bfloat16_checkpoint_is_the_first_mention(tmp_path):
    save_file({"w": np.array([1.5], BFLOAT16)}, tmp_path / "model.safetensors")
    program = """
from staged.models.checkpoints import Checkpoint
print(Checkpoint("", sys.argv[1]).tensor("w", (1,)))
"""
    assert _printed(program, tmp_path) == "[1.5]"
