"""Runs `ddp-lab verify` on faulty and healthy scripts, and counts what it gets right.

    python benchmarks/verify_cases.py [--cuda] [PART OF A CASE ...]

A case whose framework is not installed fails. TRL's need `pip install trl peft`. On a CPU, plain.py's ranks are forked
from the tests' server, which has imported torch.
"""

import argparse
import importlib
import json
import runpy
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

SCRIPTS = Path(__file__).parent.parent / "tests" / "fixtures" / "verify"
FAULTS = runpy.run_path(str(SCRIPTS / "cases.py"))["FAULTS"]
sys.path.append(str(SCRIPTS.parent.parent))
harness = importlib.import_module("harness")
FRAMEWORKS = ("trainer {}", "trl {}", "lightning {}", "accelerate {}", *(f"deepspeed {{}} {n}" for n in range(4)))
FSDP = (
    *("fsdp", "fsdp bf16", "fsdp fp16", "fsdp mixed", "fsdp accumulation=2 batch_norm"),
    *("fsdp1", "fsdp1 bf16", "fsdp1 fp16", "fsdp1_flat", "fsdp1_flat bf16", "fsdp1_flat fp16"),
)
PLAIN = ("bf16", "fp16", "bf16_weights", "tensor_parallel", "by_hand bf16 batch_norm")
ON_CPU = {  # None: healthy
    **{f"plain {word} faulty": expected for word, expected in FAULTS.items()},
    **dict.fromkeys(f"plain {words}" for words in (*FAULTS, *PLAIN, *FSDP)),
    **dict.fromkeys(f"frameworks {each.format(p)}" for each in FRAMEWORKS for p in ("fp32", "bf16")),
    "frameworks lightning fp16": None,  # on a CPU, the other frameworks refuse fp16 or ignore it
    "frameworks trainer fp32 faulty": ("gradient", "unequal_terms"),
}
ON_GPU = {
    "frameworks trainer bf16 cuda large faulty": ("gradient", "unequal_terms"),
    "frameworks trainer bf16 cuda large": None,
    **dict.fromkeys(f"frameworks {name} fp16 cuda" for name in ("trainer", "trl", "accelerate")),
    **dict.fromkeys(f"frameworks deepspeed fp16 cuda {stage}" for stage in (2, 3)),
    **dict.fromkeys(f"plain cuda {words}" for words in ("fp16", "fsdp mixed", "fsdp1", "fsdp1_flat bf16")),
}


def run(case: str, expected: tuple[str, str | None] | None) -> str:
    script, *words = case.split()
    with tempfile.TemporaryDirectory() as folder:
        device, started = "cuda" if "cuda" in words else "cpu", time.monotonic()
        keys = ["verify", "hang_timeout_s=120", f"hydra.run.dir={folder}/run", f"device={device}"]
        command = ["--", SCRIPTS / f"{script}.py", *words]
        if (script, device) == ("plain", "cpu"):
            harness.call(*keys, *harness.WARM, *command)
        else:
            subprocess.run([sys.executable, "-m", "ddp_lab", *keys, *command], cwd=folder, capture_output=True)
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
    parser.add_argument("--cuda", action="store_true")
    options = parser.parse_args()
    cases = ON_GPU if options.cuda else ON_CPU
    chosen = [case for case in cases if any(part in case for part in options.parts)]
    tally = Counter(run(case, cases[case]) for case in chosen)
    print(dict(tally))
    sys.exit(any("WRONG" in outcome or outcome == "faulty undecided" for outcome in tally))
