"""Settings and Kubernetes objects share a parser, but not a grammar."""

import pytest

from nearfit.model.errors import NearfitError
from nearfit.model.quantities import parse_quantity, parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("2Gi", 2 << 30), ("1.5k", 1500), ("1e9", 10**9), ("1024Pi", 1 << 60), (" 0 ", 0)]
)
def test_the_usual_forms_mean_the_same_in_both(text, size):
    assert (parse_size(text), parse_quantity(text)) == (size, size)


@pytest.mark.parametrize(("text", "size"), [("2K", 2000), ("2 Gi", 2 << 30), ("1e3Mi", 1000 << 20)])
def test_only_a_setting_accepts_a_capital_k_a_space_or_an_exponent_with_a_unit(text, size):
    assert (parse_size(text), parse_quantity(text)) == (size, None)


@pytest.mark.parametrize(
    ("text", "amount"), [("1Ei", 1 << 60), ("1E", 10**18), ("+2Gi", 2 << 30), ("3000m", 3), ("20e-1", 2)]
)
def test_only_an_object_accepts_exa_milli_or_a_sign(text, amount):
    assert parse_quantity(text) == amount
    with pytest.raises(NearfitError, match="is not a size"):
        parse_size(text)


def test_a_setting_rounds_down_and_an_object_rounds_up():
    assert (parse_size("0.1Ki"), parse_quantity("0.1Ki")) == (102, 103)
