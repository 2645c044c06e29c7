"""Reads numbers from the environment."""

from __future__ import annotations

import os

from staged.errors import ArgumentError, StagedError


def integer_setting(
    name: str, least: int, most: int = 10**9, error: type[StagedError] = ArgumentError
) -> int | None:
    """The environment variable `name`, checked against its bounds. None where it is not set."""
    setting = os.environ.get(name, "").strip()
    if not setting:
        return None
    if not (setting.isdecimal() and len(setting) < 20 and least <= int(setting) <= most):
        raise error(f"{name}={setting} is not an integer from {least} to {most:,}")
    return int(setting)
