import pytest
from split_cases import CASES, check

from harness import Lab

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CASES)
def test_a_split_model_is_diagnosed_on_nccl(tmp_path, name):
    check(Lab(tmp_path, device="cuda"), name, "hang_timeout_s=60")
