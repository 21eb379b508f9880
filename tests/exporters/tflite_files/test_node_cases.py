"""ONNX's node tests: each case matches or is refused with a reason. docs/ops.md counts them."""

import pytest
from node_cases import CLAIMED, outcomes
from ops_page import PAGE, render


@pytest.mark.parametrize("op", CLAIMED)
def test_each_case_matches_or_is_refused(op):
    reasons = outcomes(op)
    assert None in reasons, f"no case of {op} matches"
    assert all(reason is None or len(reason) > 20 for reason in reasons)


def test_the_page_of_ops_is_current():
    assert PAGE.read_text("utf-8") == render(), "run: python tests/ops_page.py"
