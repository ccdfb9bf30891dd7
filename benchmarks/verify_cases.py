"""Runs `ddp-lab verify` on faulty and healthy scripts, and counts what it gets right.

    python benchmarks/verify_cases.py [--jobs N] [--cuda] [PART OF A CASE ...]

A case whose framework is not installed fails. TRL's need `pip install trl peft`.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPTS = Path(__file__).parent.parent / "tests" / "fixtures" / "verify"
FAULTS = runpy.run_path(str(SCRIPTS / "cases.py"))["FAULTS"]
FRAMEWORKS = ("trainer {}", "trl {}", "lightning {}", "accelerate {}", *(f"deepspeed {{}} {n}" for n in range(4)))
PLAIN = (
    "bf16",
    "fp16",
    "bf16_weights",
    "fsdp",
    "fsdp mixed",
    "fsdp fp16",
    "tensor_parallel",
    "by_hand bf16 batch_norm",
)
ON_CPU = {  # None: healthy
    **{f"plain {word} faulty": expected for word, expected in FAULTS.items()},
    **dict.fromkeys(f"plain {words}" for words in (*FAULTS, *PLAIN)),
    **dict.fromkeys(f"frameworks {each.format(p)}" for each in FRAMEWORKS for p in ("fp32", "bf16")),
    "frameworks trainer fp32 faulty": ("gradient", "unequal_terms"),
}
ON_GPU = {
    "frameworks trainer bf16 cuda large faulty": ("gradient", "unequal_terms"),
    "frameworks trainer bf16 cuda large": None,
    **dict.fromkeys(f"frameworks {name} fp16 cuda" for name in ("trainer", "trl", "accelerate")),
    **dict.fromkeys(f"plain cuda {words}" for words in ("fp16", "fsdp mixed", "fsdp1", "fsdp1_flat bf16")),
}


def run(case: str, expected: tuple[str, str | None] | None) -> str:
    script, *words = case.split()
    with tempfile.TemporaryDirectory() as folder:
        keys = ["hang_timeout_s=120", "hydra.run.dir=run", f"device={'cuda' if 'cuda' in words else 'cpu'}"]
        command, started = [sys.executable, "-m", "ddp_lab", "verify", *keys], time.monotonic()
        subprocess.run([*command, "--", SCRIPTS / f"{script}.py", *words], cwd=folder, capture_output=True)
        result = json.loads(Path(folder, "run", "result.json").read_text())
    errors = [finding for finding in result["findings"] if finding["severity"] == "error"]
    found = (errors[0]["cause"], errors[0]["pattern"]) if errors else None
    outcome = "undecided" if result["status"] == "inconclusive" else "right" if found == expected else "WRONG"
    said = errors[0]["message"] if errors else result["error"] or result["checks"][0]["detail"]
    print(f"{outcome:9} {time.monotonic() - started:4.0f} s  {case}: {said}", flush=True)
    return f"{'healthy' if expected is None else 'faulty'} {outcome}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--cuda", action="store_true")
    options = parser.parse_args()
    cases = ON_GPU if options.cuda else ON_CPU
    chosen = [case for case in cases if any(part in case for part in options.parts)]
    with ThreadPoolExecutor(options.jobs) as pool:
        tally = Counter(pool.map(run, chosen, map(cases.get, chosen)))
    print(dict(tally))
    sys.exit(any("WRONG" in outcome for outcome in tally))
