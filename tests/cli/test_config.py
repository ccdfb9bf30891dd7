import subprocess
import sys

import pytest
import yaml

import ddp_lab
from ddp_lab.cli.composer import Composer
from ddp_lab.cli.main import main
from ddp_lab.cli.overrides import normalise
from ddp_lab.cli.plan import plan
from ddp_lab.core.job import GROUPS, OVERLAYS
from harness import ROOT, SPECIMENS, TINY_REDUCER, call


def job_of(*overrides, config_dir=None):
    composer = Composer(config_dir)
    planned = plan(composer, composer.compose([normalise(text, False) for text in overrides]))
    assert planned.refusal is None
    return planned.job


SHIPPED = [f"{file.parent.name}={file.stem}" for file in sorted(ROOT.glob("conf/*/*.yaml"))]
SHIPPED += [f"experiment={file.stem}" for file in sorted(ROOT.glob("experiments/*.yaml"))]


@pytest.mark.parametrize("choice", SHIPPED)
def test_every_shipped_config_composes(choice):
    group, name = choice.split("=")
    needs = {
        "workload=script": ["workload.module=train"],
        "fault=fast_path": ["workload=ulysses"],
        "launcher=command": ["workload=script", "workload.command=sh"],
        "backend=mpi": ["launcher=mpirun"],
        "launcher=kubeflow": ["kubeflow.volume_claim=results"],
    }
    job = job_of(choice, *needs.get(choice, []))
    assert (getattr(job, group).name if group in GROUPS else getattr(job.origin, group)) == name
    assert group in GROUPS + OVERLAYS


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("bucket_cap=25", "bucket_cap=25: no such key. Did you mean bucket_cap_mb?"),
        ("+wrold_size=4", "wrold_size=4: no such key. Did you mean world_size?"),
        ("workload.param_cont=3", "workload.param_cont=3: no such key. Did you mean workload.param_count?"),
        ("param_count=3", "Did you mean workload.param_count?"),
        ("workload.steps=3", "Did you mean steps?"),
        ("wrkload=sft", "Did you mean workload?"),
        ("workload=reduser", "workload=reduser: no such option. Did you mean reducer?"),
        ("precision=int4", "precision=int4: no such option. Use one of: bf16,"),
        ("steps=many", "steps=many is not valid. Use a whole number."),
        ("steps=2.5", "steps=2.5 is not valid"),
        ("steps=0", "steps=0 is too small. Use 1 or more."),
        ("bucket_cap_mb=-1", "bucket_cap_mb=-1 is too small"),
        ("bucket_cap_mb=nan", "bucket_cap_mb=nan is not valid"),
        ("no_sync=maybe", "Use true or false"),
        ("comm_hook=zip", "comm_hook=zip is not valid. Use one of none, fp16, bf16, powersgd or null"),
        ("bucket_cap_mb=25,100", "bucket_cap_mb=25,100 has several values. Add -m"),
        ("experiment=bucket_study", "is a sweep. Add -m."),
        ("backend=nccl device=cpu", "backend=nccl needs a GPU, but device=cpu"),
        ("profile=nsys device=cpu", "profile=nsys needs a GPU"),
        ("world_size=3 nodes=2", "cannot be shared equally"),
        ("env.OMP_NUM_THREADS=0", "is no number of threads"),
        ("timeout_s=1e30", "is too large"),
        ("workload=reducer,sft workload.param_count=2 -m", "workload.param_count=2: no such key"),
        ("nodes=2", "launcher=local uses one host"),
        ("env.RANK=3", "the launcher sets this variable itself"),
        ("python=/no/such/python", "python=/no/such/python is not a program"),
        ("workload.sleep_cycles=5 device=cpu", "Use workload.backward_delay_ms"),
        ("workload=sft workload.dataset=./absent.jsonl", "absent.jsonl"),
        ("workload=sft workload.model=./absent", "workload.model=./absent does not exist"),
        ("workload._target_=nowhere.Nothing", "workload._target_=nowhere.Nothing cannot be loaded"),
        ("workload._target_=pathlib.Path", "is no workload"),
        ("label=${nothing}", "nothing"),
        ("steps 5", "is not an override"),
        ("train.py", "use: ddp-lab watch -- train.py"),
        ("--world-size 4", "--world-size is no flag of ddp-lab. Write settings as world_size=VALUE"),
        ("--bogus", "Write settings as KEY=VALUE"),
        ("cluster=ours", "--config-dir DIR, as DIR/cluster/ours.yaml"),
        ("steps=[1", "cannot be read"),
        ("steps=5,many -m", "steps=many is not valid"),
        ("workload=reducer,reduser -m", "no such option"),
    ],
)
def test_a_bad_config_is_refused_and_leaves_nothing(lab, overrides, expected):
    outcome = lab(*overrides.split())
    assert outcome.code == 2
    assert expected in outcome.output
    assert not outcome.path.exists()


def test_a_mistyped_command_is_refused():
    assert call("compar", "x") == (2, "error: compar is neither a command nor KEY=VALUE. Did you mean compare?\n")


def test_the_version_is_the_labs_own(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out.startswith(f"ddp-lab {ddp_lab.__version__}, with Hydra 1.")


def test_a_users_workload_has_typed_keys(lab):
    outcome = lab(*SPECIMENS, "workload=specimen", "workload.dropout=lots")
    assert outcome.code == 2
    assert "workload.dropout=lots is not valid. Use a number." in outcome.output
    outcome = lab(*SPECIMENS, "workload=inspector", "workload.prepare_s=-1")
    assert outcome.code == 2 and "time runs forwards" in outcome.output


@pytest.mark.parametrize("arguments", [["--help"], ["workload=sft", "steps=0"], ["workload=sft", "--cfg", "job"]])
def test_the_parent_answers_without_heavy_imports(arguments):
    code = "import sys; from ddp_lab.cli.main import main; main(sys.argv[1:]); print('loaded', *sys.modules)"
    output = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=60).stdout
    loaded = set(output.rpartition("loaded")[2].split())
    assert "hydra" in loaded
    assert not loaded & {"torch", "transformers", "datasets", "pandas", "numpy"}


def test_help_explains_the_chosen_workloads_keys():
    code, output = call("workload=sft", "--help")
    assert code == 0
    assert "workload.batch_size=2" in output and "Examples per rank" in output


def test_cfg_shows_the_defaults_of_the_schema():
    config = yaml.safe_load(call("--cfg", "job", "workload=sft")[1])
    assert (config["workload"]["padding"], config["no_sync"]) == ("longest", True)


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("env.X=INFO", "INFO"),
        ("env.X=007", "007"),
        ("env.X=1.10", "1.10"),
        ("env.X=True", "True"),
        ("env.X=0,1", "0,1"),
        ("env.X=^lo,docker0", "^lo,docker0"),
        ("env.X=/données/a=b/it's", "/données/a=b/it's"),
        ("+env.X=1", "1"),
        ("env.X=null", None),
    ],
)
def test_a_variable_keeps_its_text(override, value):
    assert job_of(override).env == {"X": value}


OVERLAY = "# @package _global_\ndefaults:\n  - override /backend: gloo\nworld_size: 4\nsteps: 7\nlabel: café\n"


def write_overlay(folder, content, name="cluster/ours.yaml"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)


@pytest.mark.parametrize(
    "content",
    [
        OVERLAY.encode(),
        OVERLAY.encode("utf-8-sig"),
        OVERLAY.encode("utf-16"),
        OVERLAY.replace("\n", "\r\n").encode(),
        ("\n\n" + OVERLAY.replace("\n", "\n\n")).encode(),
        ("# Our cluster\n" + OVERLAY).encode(),
        OVERLAY.partition("\n")[2].encode(),
        (OVERLAY + "env:\n  # NCCL_DEBUG: INFO\n").encode(),
    ],
    ids=["clean", "bom", "utf16", "crlf", "blank-lines", "title", "no-header", "empty-block"],
)
def test_an_overlay_reads_the_same_however_it_was_saved(tmp_path, content):
    job = job_of("cluster=ours", config_dir=write_overlay(tmp_path, content))
    assert (job.backend.name, job.world_size, job.label) == ("gloo", 4, "café")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("env:\n\tA: 1\n", "ours.yaml:2: found character '\\t' that cannot start any token. Indent with spaces"),
        ("steps: 1\nsteps: 2\n", "ours.yaml:2: found duplicate key steps"),
        ("steps: [1\n", "ours.yaml:2:"),
        ("world_size:4\n", "ours.yaml:1: expected `key: value` lines"),
        ("steps: 2\nWorld_Size: 4\n", "ours.yaml:2: World_Size=4: no such key. Did you mean world_size?"),
        ("workload:\n  param_mib: big\n", "ours.yaml:2: workload.param_mib=big is not valid"),
        ("launcher: torchrun\n", "defaults: [override /launcher: torchrun]"),
        ("label: café\n".encode("cp1252"), "ours.yaml:1"),
    ],
)
def test_a_broken_overlay_is_named_with_its_line(lab, tmp_path, content, expected):
    outcome = lab("--config-dir", write_overlay(tmp_path, content), "cluster=ours")
    assert outcome.code == 2
    assert expected in outcome.output


def test_precedence(tmp_path):
    write_overlay(tmp_path, "steps: 7\nseed: 7\nworld_size: 7\n")
    folder = write_overlay(tmp_path, "seed: 8\nworld_size: 8\n", "experiment/mine.yaml")
    job = job_of("cluster=ours", "experiment=mine", "world_size=9", *TINY_REDUCER, config_dir=folder)
    assert (job.grad_accum, job.timeout_s, job.steps, job.seed, job.world_size) == (1, 90, 7, 8, 9)


def test_a_users_option_wins_over_ours_but_their_own_apps_config_does_not(tmp_path):
    write_overlay(tmp_path, "model: theirs\n", "config.yaml")
    assert job_of("cluster=laptop", config_dir=write_overlay(tmp_path, "seed: 5\n", "cluster/laptop.yaml")).seed == 5


def test_the_reference_study():
    job = job_of("experiment=sft_gsm8k")
    sft = job.workload.build()
    assert (sft.model, sft.dataset, sft.dataset_config) == ("Qwen/Qwen2.5-1.5B-Instruct", "openai/gsm8k", "main")
    assert (sft.batch_size, sft.max_seq_length, sft.padding, sft.num_workers) == (2, 512, "max_length", 2)
    assert (job.warmup_steps, job.steps, sft.learning_rate, job.max_grad_norm) == (5, 195, 2e-5, None)


@pytest.mark.parametrize(
    ("total", "warmup", "accum", "expected"),
    [(200, 5, 4, (2, 48, 2)), (5, 5, 1, (0, 5, 10)), (3, 5, 1, (0, 3, 10)), (8, 5, 4, (0, 2, 2)), (9, 0, 2, (0, 4, 5))],
)
def test_bench_variables_count_micro_batches(monkeypatch, total, warmup, accum, expected):
    for name, value in {"MAX_STEPS": total, "WARMUP_STEPS": warmup, "GRAD_ACCUM": accum, "BATCH_SIZE": 3}.items():
        monkeypatch.setenv(f"BENCH_{name}", str(value))
    job = job_of("experiment=sft_gsm8k")
    assert (job.warmup_steps, job.steps, job.workload.build().log_every) == expected
    assert (job.grad_accum, job.workload.build().batch_size) == (accum, 3)


def test_a_bad_bench_variable_is_refused(lab, monkeypatch):
    monkeypatch.setenv("BENCH_MAX_STEPS", "lots")
    outcome = lab("experiment=sft_gsm8k")
    assert outcome.code == 2
    assert "'lots' is no count" in outcome.output
