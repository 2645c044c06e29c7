"""Runs the `staged` command in this process."""

import json

import pytest

from staged.cli.main import main


def _words(command):
    return command.split() if isinstance(command, str) else command


@pytest.fixture
def as_json(capsys):
    def run(command):
        assert main([*_words(command), "--json"]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


@pytest.fixture
def refusal(capsys):
    """The exit status of a command that must fail, and the one line that it gives."""

    def run(command):
        try:
            status = main(_words(command))
        except SystemExit as exit:
            status = exit.code
        printed, errors = capsys.readouterr()
        (line,) = (line for line in errors.splitlines() if not line.startswith("Step "))
        assert status and not printed and line.startswith("error: ")
        return status, line

    return run
