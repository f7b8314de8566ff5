import pytest

from tests.support.stepped_loop import SteppedLoop


@pytest.fixture(autouse=True)
def no_loop_outlives_its_test():
    yield
    for loop in list(SteppedLoop.open):
        loop.kill()
