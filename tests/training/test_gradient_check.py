from unittest.mock import Mock

import pytest

from ddp_lab.training.checks.gradient import decide_on_check


@pytest.mark.parametrize(
    ("verify", "mib", "runs", "is_shown_as_not_run"),
    [(None, 256, True, False), (None, 257, False, True), (True, 257, True, False), (False, 1, False, False)],
)
def test_a_check_that_is_left_out_for_the_models_size_says_so(verify, mib, runs, is_shown_as_not_run):
    ctx = Mock(**{"job.verify": verify})
    assert decide_on_check(ctx, "a_check", mib * 2**20) == runs
    assert [call.args[:2] for call in ctx.add_check.mock_calls] == [("a_check", None)] * is_shown_as_not_run
