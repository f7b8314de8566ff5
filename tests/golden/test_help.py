"""Every command, flag and default, as --help shows them."""

import os
import re

import pytest

from tests.support.golden import GOLDENS, assert_golden
from tests.support.node import nearfit

LISTED = (GOLDENS / "help/nearfit.txt").read_text().partition("Commands:")[2]


@pytest.mark.parametrize("command", ["", *re.findall(r"^  (\S+)", LISTED, re.MULTILINE)])
def test_help_is_unchanged(command):
    def observe():
        result = nearfit(*command.split(), "--help", env=os.environ | {"COLUMNS": "120"})
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    assert_golden(f"help/{command or 'nearfit'}.txt", observe, settles=False)
