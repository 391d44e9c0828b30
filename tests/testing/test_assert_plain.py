import collections
import subprocess
import sys

import pytest
import torch

from outsan.testing import assert_plain

ONE = torch.ones(1)


def test_plain_values_pass_at_any_depth():
    shared = [ONE]
    deep = {"a": (shared, shared), 3: ()}
    for _ in range(2000):
        deep = [deep]
    assert assert_plain(deep) is None


@pytest.mark.parametrize(
    ("value", "found"),
    [
        (None, "None"),
        (1.0, "of type float"),
        (torch.nn.Parameter(ONE), "of type Parameter"),
        (collections.OrderedDict(a=ONE), "of type OrderedDict"),
        (ONE.max(dim=0), "of type max"),
    ],
)
def test_the_first_other_value_is_named_with_the_cure(value, found):
    with pytest.raises(AssertionError, match=rf"`attentions\.1` is {found}.*outsan\.sanitize"):
        assert_plain({"logits": ONE, "attentions": (ONE, value), "later": "text"})


def test_a_cycle_is_not_plain():
    cycle = [ONE]
    cycle.append(cycle)
    with pytest.raises(AssertionError, match="`1` contains itself"):
        assert_plain(cycle)


def test_torch_is_all_that_it_imports():
    code = (
        "import sys, outsan.testing; outsan.testing.assert_plain(());"
        "print({'transformers', 'hypothesis'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
