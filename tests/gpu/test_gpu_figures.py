import pytest
from measured_script import MEASURED, assert_figures

pytestmark = pytest.mark.gpu


def test_a_scripts_figures_are_read_from_the_device_without_waiting_for_it(lab):
    """The script has torch raise an error at any synchronisation, and its pauses are kernels."""
    run = lab("watch", "device=cuda", "world_size=1", "--", MEASURED).passed()
    assert not run.result["notes"]
    assert_figures(run, ranks=1)
