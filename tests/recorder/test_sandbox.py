import http.server
import os
import subprocess
import sys
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.recorder import sandbox
from harness import FIXTURES

SEEDS = 40
ENTER = "import sys, pathlib; from ddp_lab.recorder import sandbox; sandbox.enter(pathlib.Path(sys.argv[1]))\n"
SAVE_AND_ROTATE = """
import os, shutil, subprocess
folder = os.environ["CHECKPOINTS"]
for name in ("best.pt", "new.pt"):
    pathlib.Path(folder, name).write_text("trial")
print(pathlib.Path(folder, "best.pt").read_text())
shutil.rmtree(folder)
if sandbox.landlock.is_available():
    os.system(f"echo trial > {folder}/best.pt")
    subprocess.run(["rm", "-r", folder])
"""


def contents(folder):
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture
def run_folder(tmp_path):
    (path := tmp_path / "run").mkdir()
    yield path
    sandbox.clear(path)


@pytest.fixture
def in_sandbox(tmp_path, run_folder):
    (tmp_path / "work").mkdir()

    def run(code, first="", **variables):
        command = [sys.executable, "-c", first + ENTER + code, run_folder]
        environ = os.environ | {name: str(value) for name, value in variables.items()}
        return subprocess.run(command, cwd=tmp_path / "work", env=environ, capture_output=True, text=True, timeout=60)

    return run


def test_a_script_sees_its_changes_as_without_the_sandbox_and_makes_none(tmp_path, run_folder):
    def operate(name, *more):
        for seed in range(SEEDS):
            (folder := tmp_path / name / str(seed) / "a").mkdir(parents=True)
            (folder / "a").write_text("old")
            (folder / "b").mkdir()
            (folder.parent / "b").write_text("older")
        before = contents(tmp_path / name)
        command = [sys.executable, FIXTURES / "verify" / "file_operations.py", tmp_path / name, str(SEEDS), *more]
        return subprocess.check_output(command, text=True, timeout=60).splitlines(), contents(tmp_path / name) == before

    (expected, is_plain_untouched), (seen, is_untouched) = operate("plain"), operate("protected", run_folder)
    assert (is_plain_untouched, is_untouched) == (False, True)
    assert next((pair for pair in zip(seen, expected, strict=True) if pair[0] != pair[1]), None) is None


@pytest.mark.skipif(not sandbox.landlock.is_available(), reason="this kernel has no Landlock")
def test_the_kernel_refuses_what_python_does_not_see(tmp_path, in_sandbox):
    (tmp_path / "work" / "best.pt").write_text("mine")
    done = in_sandbox("import os; os.system('echo x > best.pt; rm best.pt; mkdir new; mktemp')")
    assert done.stderr.count("Permission denied") == 3 and "ddp_lab-" in done.stdout
    assert [path.read_text() for path in (tmp_path / "work").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("variables", "below"),
    [
        ("HF_DATASETS_CACHE HF_HUB_CACHE HF_MODULES_CACHE HF_XET_CACHE TORCHINDUCTOR_CACHE_DIR", "checkpoints"),
        ("TORCH_EXTENSIONS_DIR TRITON_CACHE_DIR CUDA_CACHE_PATH PYTORCH_KERNEL_CACHE_PATH", "checkpoints"),
        ("HF_HOME TORCH_HOME", "hub/checkpoints"),
        ("HF_HOME", "datasets"),
        ("XDG_CACHE_HOME", "huggingface/hub/checkpoints"),
    ],
)
def test_checkpoints_inside_a_cache_stay(tmp_path, in_sandbox, variables, below):
    (folder := tmp_path / "scratch" / below).mkdir(parents=True)
    (folder / "best.pt").write_text("mine")
    before = contents(folder)
    done = in_sandbox(SAVE_AND_ROTATE, CHECKPOINTS=folder, **dict.fromkeys(variables.split(), tmp_path / "scratch"))
    assert (done.stdout, done.returncode, contents(folder)) == ("trial\n", 0, before)


def test_checkpoints_in_shared_memory_stay_and_shared_memory_works(in_sandbox):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "best.pt").write_text("mine")
        before = contents(Path(folder))
        sharing = "import multiprocessing; print(multiprocessing.Value('i', 7).value, file=open('/dev/stdout', 'w'))"
        done = in_sandbox(SAVE_AND_ROTATE + sharing, CHECKPOINTS=folder)
        assert (sorted(done.stdout.split()), contents(Path(folder))) == (["7", "trial"], before)


def test_only_the_hubs_downloads_are_kept_and_other_downloaded_code_can_be_imported(tmp_path, in_sandbox):
    hub = tmp_path / "hub"
    code = """
for name in ("models--a--b", "mine"):
    (folder := pathlib.Path(os.environ["HF_HUB_CACHE"], name)).mkdir()
    (folder / "downloaded.py").write_text("print('imported')")
sys.path.append(str(folder))
import downloaded
"""
    assert in_sandbox("import os" + code, HF_HUB_CACHE=hub).stdout == "imported\n"
    assert [path.name for path in hub.iterdir()] == ["models--a--b"]


@pytest.mark.parametrize("version", [0, sandbox.landlock.version()])
def test_a_host_without_landlock_says_so_itself(tmp_path, in_sandbox, version):
    acting = f"from ddp_lab.recorder.sandbox import landlock; landlock.version = lambda: {version}\n"
    in_sandbox("", first=acting + "import socket; socket.gethostname = lambda: 'node7'\n")
    notes = RunFolder(tmp_path).sandbox_notes()
    assert [note.startswith("The kernel of node7 has no Landlock") for note in notes] == [True] * (version < 2)


def test_trackers_are_off_whatever_the_script_asks_for(tmp_path, in_sandbox):
    (tmp_path / "work" / "wandb.py").write_text("def init(mode=None): print(mode)")
    done = in_sandbox("import os, wandb; wandb.init(mode='online'); print(os.environ['WANDB_MODE'])")
    assert done.stdout.split() == ["disabled", "disabled"]


@pytest.mark.parametrize("client", ["http.client", *filter(find_spec, ("httpx", "httpx2"))])
def test_downloads_pass_and_uploads_do_not(in_sandbox, client):
    methods = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            methods.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_port
        request = f"{client}.request(m, 'http://127.0.0.1:{port}/runs', trust_env=False)"
        if client == "http.client":
            request = f"c = http.client.HTTPConnection('127.0.0.1', {port}); c.request(m, '/runs'); c.getresponse()"
        done = in_sandbox(f"import {client}\nfor m in ('GET', 'POST'): {request}")
        server.shutdown()
    assert methods == ["GET"] and "sends no HTTP POST" in done.stderr
