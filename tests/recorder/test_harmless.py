"""Whatever befalls the recorder, its process goes on as it would have. Each case is a process without torch."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import gc, os, shutil, signal, sys, threading, time
from pathlib import Path
folder = Path(sys.argv[1])
def start():
    from ddp_lab.recorder.core import Recorder
    return Recorder(folder, 0)
def fail(recorder):
    recorder.safely(int, "no number")
    assert recorder.journal.broken
"""
CASES = {
    "stderr is on a full disk": """
        os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
        fail(start())
    """,
    "stderr is a pipe that nobody empties": """
        import fcntl
        _, pipe = os.pipe()
        os.write(pipe, bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
        os.dup2(pipe, 2)
        fail(start())
    """,
    "stderr has no reader, and the script dies of SIGPIPE": """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, pipe = os.pipe()
        os.close(reader)
        os.dup2(pipe, 2)
        fail(start())
    """,
    "stderr is closed": """
        os.close(2)
        recorder = start()
        assert os.open(os.devnull, os.O_WRONLY) == 2
        sys.stderr.close()
        fail(recorder)
    """,
    "the run folder and the working directory are removed": """
        os.chdir(folder)
        folder.rmdir()
        start().close()
    """,
    "the run folder is removed before the journal's next segment": """
        from ddp_lab.core.runs import events
        from ddp_lab.core.runs import journal
        recorder, journal.SEGMENT_BYTES = start(), 10
        shutil.rmtree(folder)
        recorder.journal.event(events.Done(0.0, "0", 1, None))
        recorder.close()
        assert recorder.journal.broken and not folder.exists()
    """,
    "no thread can be started": """
        threading.stack_size(2**46)
        start().close()
    """,
    "the script's own files take the journal's descriptors": """
        recorder = start()
        (folder / "weights").write_text("precious")
        own = os.open(folder / "weights", os.O_RDWR)
        for number in range(3, 200):
            os.dup2(own, number)
        recorder.close()
        assert (folder / "weights").read_text() == "precious"
    """,
    "the script blocks a signal, to wait for it later": """
        start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.1)
        assert signal.sigwait([signal.SIGUSR1]) == signal.SIGUSR1
    """,
    "a signal's handler raises an exception inside the recorder": """
        def handler(*_arguments):
            raise TimeoutError
        signal.signal(signal.SIGALRM, handler)
        try:
            start().safely(signal.raise_signal, signal.SIGALRM)
        except TimeoutError:
            sys.exit(0)
        sys.exit("it was swallowed")
    """,
    "Ctrl-C comes during a garbage collection": """
        import functools, _thread
        from ddp_lab.recorder.gauges import Gauges
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gauges = Gauges()
        class Cycle(list):
            __del__ = staticmethod(functools.partial(_thread.interrupt_main))
        cycle = Cycle()
        cycle.append(cycle)
        del cycle
        try:
            gc.collect()
            time.sleep(0.1)
        except KeyboardInterrupt:
            sys.exit(not 0 < gauges.gc_ms < 10_000)
        sys.exit("it was swallowed")
    """,
}


@pytest.mark.parametrize("code", CASES.values(), ids=CASES)
def test_the_process_goes_on_when(tmp_path, code):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=30)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
