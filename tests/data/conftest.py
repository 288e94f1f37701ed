"""The reader's tests match error messages in their command-line spelling."""

import pytest

from sparsedeploy.errors import is_command_line


@pytest.fixture(autouse=True)
def command_line_messages():
    with is_command_line.set(True):
        yield
