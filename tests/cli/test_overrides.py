import pytest

from ddp_lab.cli.overrides import normalise
from ddp_lab.core.errors import ConfigError


@pytest.mark.parametrize("override", ["workload={args:[1.10,True]}", "workload.args.0=1.10", "+mpirun.args.1=a,True"])
def test_an_override_that_would_change_a_word_is_refused(override):
    with pytest.raises(ConfigError, match="may change the words"):
        normalise(override, sweeping=True)


@pytest.mark.parametrize("override", ["workload.args.0='1.10'", "workload.args.0=1.5", "steps=range(1,4)"])
def test_one_that_would_not_is_taken(override):
    assert normalise(override, sweeping=True) == override


@pytest.mark.parametrize("word", ["{a:1,b:2}", '--j={"a":[1,2],"b":{"c":1,"d":2}}'])
def test_balanced_braces_are_one_word(word):
    assert normalise(f"workload.args=[--j,{word},x]", sweeping=False) == f"workload.args=[--j,'{word}',x]"
