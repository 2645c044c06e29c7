"""The docs' code runs and prints what they show, and the reference lists every public name."""

import importlib
import re

import pytest

import staged
from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _without_comment(line):
    return " ".join(line.partition("#")[0].split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, capsys):
    text, names, printed = page.read_text("utf-8"), {"__name__": "page"}, iter(())
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
            printed = map(_without_comment, capsys.readouterr().out.splitlines())
        elif language == "text":
            for line in map(_without_comment, block.splitlines()):
                assert line == "..." or line in printed, line
    for link in re.findall(r"\]\(([^)#:]+)[#)]", text):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize(
    "name",
    [
        "numpy",
        "numpy.fft",
        "numpy.linalg",
        "nn",
        "random",
        "debug",
        "errors",
        "models",
        "onnx",
        "stages",
    ],
)
def test_the_reference_lists_every_public_name(name):
    words = set(re.findall(r"\w+", (ROOT / "docs/reference.md").read_text("utf-8")))
    assert {*staged.__all__, *importlib.import_module(f"staged.{name}").__all__} <= words
