"""The real system call, with ended processes and absent nodes. tests/vm checks that pages move."""

import os
import subprocess

import pytest

from nearfit.host.migration import migrate_pages
from nearfit.model.errors import NearfitError

ABSENT_NODE = 63


def test_a_process_that_has_ended_is_no_error_but_a_node_that_cannot_be_used_is():
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        migrate_pages(child.pid, {ABSENT_NODE}, {0})
    migrate_pages(child.pid, {ABSENT_NODE}, {0})

    with pytest.raises(NearfitError, match="Invalid argument"):
        migrate_pages(os.getpid(), {0}, {ABSENT_NODE})
