import shutil

import pytest

import netns
import slurm_cluster


@pytest.fixture(scope="package")
def slurm_conf():
    if reason := slurm_cluster.why_unavailable():
        pytest.skip(reason)
    with slurm_cluster.two_nodes() as path:
        yield path


@pytest.fixture
def slurm(slurm_conf, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm_conf)


@pytest.fixture
def open_mpi(monkeypatch):
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    return shutil.which("mpirun.openmpi") or pytest.skip("needs Debian's openmpi-bin")


@pytest.fixture
def mpich():
    return shutil.which("mpirun.mpich") or pytest.skip("needs Debian's mpich")


@pytest.fixture
def hosts():
    if reason := netns.why_unavailable():
        pytest.skip(reason)
    with netns.two_hosts() as made:
        yield made
