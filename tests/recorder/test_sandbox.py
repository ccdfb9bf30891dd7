import http.server
import subprocess
import sys
import threading

import pytest

from ddp_lab.recorder import sandbox
from harness import FIXTURES

SEEDS = 40
ENTER = "import sys, pathlib; from ddp_lab.recorder import sandbox; sandbox.enter(pathlib.Path(sys.argv[1]))\n"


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

    def run(code):
        command = [sys.executable, "-c", ENTER + code, run_folder]
        return subprocess.run(command, cwd=tmp_path / "work", capture_output=True, text=True, timeout=60)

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


def test_trackers_are_off_whatever_the_script_asks_for(tmp_path, in_sandbox):
    (tmp_path / "work" / "wandb.py").write_text("def init(mode=None): print(mode)")
    done = in_sandbox("import os, wandb; wandb.init(mode='online'); print(os.environ['WANDB_MODE'])")
    assert done.stdout.split() == ["disabled", "disabled"]


def test_downloads_pass_and_uploads_do_not(in_sandbox):
    methods = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            methods.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        connect = f"http.client.HTTPConnection('127.0.0.1', {server.server_port})"
        done = in_sandbox(
            f"import http.client\nfor m in ('GET', 'POST'): c = {connect}; c.request(m, '/runs'); c.getresponse()"
        )
        server.shutdown()
    assert methods == ["GET"] and "sends no HTTP POST" in done.stderr
