"""Imports the packages that only an extra installs."""

from __future__ import annotations

import importlib
from typing import Any

from staged.errors import ModelError, StagedError


def optional_import(name: str, extra: str = "models", kind: type[StagedError] = ModelError) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise kind(
            f"this needs the package {name.partition('.')[0]}, which is not installed",
            f"Install staged with its `{extra}` extra: in its folder, pip install '.[{extra}]'.",
        ) from error
