import json
import re
import shlex
import string
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.core.secrets import Secrets, is_secret_name
from harness import SPECIMENS, TINY_REDUCER, WARM, call

HUB_TOKEN = "hf_" + "aB3" * 12
NAMES = """HF_TOKEN WANDB_API_KEY AWS_SECRET_ACCESS_KEY PGPASSWORD hf-token secret_key openai-key hfToken apiKey apikey
    AccountKey X-Amz-Signature client_secret db.password DB_PASS HF_TOKEN_2 SAS_TOKEN_WRITE""".split()  # noqa: SIM905
VALUES = st.builds(
    "{}Q7{}z".format,
    st.sampled_from(["", "/", "+", "sk-", "9"]),
    st.text(string.ascii_letters + string.digits + "/+=_-.~", min_size=6, max_size=40),
)
ARGUMENTS = [  # each is a command line, with N for the name and V for the value
    *(["--N", "V"], ["-N", "V"], ["--N=V"], ["N=V"], ["+db.N=V"], ["--set", "a.N=V"]),
    *(['{"N": "V"}'], ['--config={"lr":1,"more":{"N":"V"}}'], ["{'N': 'V'}"], ["{N: V, lr: 1}"], ["a={N:V}"]),
    *(["https://host/x?N=V"], ["--data=https://host/x?a=1&N=V&b=2#c"], ["https://host/x?key=V"]),
    *(["postgresql://me:V@db:5432/x"], ["redis://:V@db"], ["amqp://me:p@V@db/x"], ["--url", "a://u:V@h,b://h2"]),
    *(["Server=db;N=V;Port=1"], ["Driver={x};Pwd={V;more};"], ["host=db N=V user=me"], ["Uid=me;Password=a b V;"]),
    *(["-H", "Authorization: Bearer V"], ["-H", "Authorization: Basic V"], ["-H", "N: V"]),
    ["bash", "-c", "python train.py --N V --lr 0.1"],
    ["bash", "-c", "cd x && python train.py --N='V' | tee log"],
    ["bash", "-c", 'python train.py --N "two words V"'],
    ["bash", "-c", "python train.py --N \\\n  V"],
    ["bash", "-c", "MY_TOKEN=V python train.py"],
    ["bash", "-c", "export N=V; python train.py"],
    ["bash", "-c", "${HOME}/run --N V"],
    ["bash", "-c", 'python train.py --json "{\\"N\\": \\"V\\"}"'],
    ["bash", "-c", "wandb login V && curl -s -u me:V https://host"],
    ["ssh", "host", "bash -c 'python train.py --N V'"],
    *(["workload.args=[--N,V],[--lr,1]"], ["workload.args=['--N','V']"]),
]


@pytest.mark.parametrize("name", NAMES)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    """TOKENIZERS_PARALLELISM tokenizer max_tokens --pad-token sort_key SORT_KEY token_level --text-key secret_name
    HF_TOKEN_PATH ms_per_token key SSH_AUTH_SOCK forward_pass monkey secrets.py HF_HUB_DISABLE_IMPLICIT_TOKEN
    """.split(),  # noqa: SIM905
)
def test_ordinary_names(name):
    assert not is_secret_name(name)


def filled(template, name, value):
    slots = {"N": name, "V": value}
    return [re.sub(r"\b[NV]\b", lambda slot: slots[slot[0]], word) for word in template]


@given(st.sampled_from(NAMES), VALUES)
def test_a_secret_in_any_form_is_hidden_and_comes_back(name, value):
    for template in ARGUMENTS:
        words = filled(template, name, value)
        data, parent = {"args": [*words, "--lr", "0.1"], "copy": f"saw {value}."}, Secrets({})
        hidden = parent.hide(data)
        assert value not in str(hidden["args"]) and hidden["args"][-2:] == ["--lr", "0.1"], template
        rank = Secrets(parent.carriers())
        assert rank.reveal(hidden) == data
        assert parent.hide(hidden) == hidden
        # As a traceback may quote it; and as a process that was told nothing may print it.
        assert value not in rank.scrub(f"{words!r} {json.dumps(words)} {shlex.join(words)}"), template
        assert value not in Secrets({}).scrub(" ".join(words)), template
        if not re.search(r"[ @]V|V;more", " ".join(template)):  # there it is only a part of the secret
            assert value not in hidden["copy"] + rank.scrub(f"bad: {value}"), template


@given(st.text(min_size=8).map(lambda text: f"Q7{text}z"))
def test_any_characters_may_be_a_secret(value):
    data, parent = {"env": {"MY_TOKEN": value}, "args": ["--password", value, f"--api-key={value}"]}, Secrets({})
    hidden = parent.hide(data)
    assert hidden == {
        "env": {"MY_TOKEN": "<secret MY_TOKEN>"},
        "args": ["--password", "<secret password>", "--api-key=<secret api_key>"],
    }
    rank = Secrets(parent.carriers())
    assert rank.reveal(hidden) == data
    assert "Q7" not in rank.scrub(f"{value} {value!r} {json.dumps(value)}")


@given(st.lists(st.lists(st.sampled_from([*"=:;,&?'\"\\ {}[]@\n", "--token", "password", "://", "x1"])).map("".join)))
def test_whatever_is_hidden_comes_back(words):
    parent = Secrets({"DB_PASSWORD": "password"})
    hidden = parent.hide(words)
    assert Secrets(parent.carriers()).reveal(hidden) == words


@pytest.mark.parametrize(
    "text",
    [
        "step 3/20  1.5 ms  loss 2.31  token=17  ms/token: 0.125  per_token=0.5",
        "SyntaxError: unexpected token: comma",
        "rows = sorted(rows, key=len)  # at /lab/secrets.py:12",
        "login(token=None) or --hf-token $HF_TOKEN or --use-auth-token --lr 0.1 or HF_TOKEN=$(cat file)",
        "--sort-key length --eos-token </s> --max-tokens 12345678 --token-file /run/token",
        "http://host:8080/model@main hf://datasets/a/b@v1 tcp://[::1]:29500",
        "Write KEY=VALUE, and name it with kubeflow.secret_name=tokens.",
    ],
)
def test_ordinary_text_stays(text):
    assert Secrets({}).scrub(text) == text and Secrets({}).hide([text]) == [text]


def test_a_short_secret_is_hidden_where_its_name_stands_beside_it():
    text = Secrets({}).scrub("steps=3,++env.MY_TOKEN=4711 --token=4711 password=4711 Namespace(api_key='abc')")
    assert "4711" not in text and "abc" not in text


def test_a_variable_that_begins_with_a_slash_is_a_secret_unless_it_is_a_file(tmp_path):
    secrets = Secrets({"AWS_SECRET_ACCESS_KEY": "/wJalr/K7MDENG", "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path)})
    assert secrets.scrub(f"/wJalr/K7MDENG {tmp_path}") == f"<secret AWS_SECRET_ACCESS_KEY> {tmp_path}"


@pytest.mark.parametrize("word", ["parameter_count", "12345678", "gradient_matches", "bfloat16", "workloads"])
def test_the_labs_own_keys_words_and_numbers_stay(word):
    data = {
        "metrics": {"parameter_count": 12345678, "loss": 0.12345678},
        "checks": [{"name": "gradient_matches", "detail": "within 0.12345678"}],
        "precision": {"_target_": "ddp_lab.workloads.Own", "autocast": "bfloat16"},
        "origin": {"import_paths": ["/home/workloads"]},
    }
    secrets = Secrets({"API_KEY": word})
    assert secrets.scrub_values(data) == data == secrets.hide(data)


def test_a_result_keeps_its_keys_whatever_the_environment_holds(lab, monkeypatch):
    monkeypatch.setenv("SORT_KEY", "parameter_count")
    monkeypatch.setenv("API_KEY", "parameter_count")
    outcome = lab(*TINY_REDUCER, "steps=1").passed()
    assert "parameter_count" in outcome.result["metrics"] | outcome.result["info"]
    assert "<secret" not in json.dumps([outcome.result, outcome.json("job.json")])


def test_a_scripts_arguments_reach_it_and_no_file(lab, tmp_path):
    script, seen = tmp_path / "train.py", tmp_path / "seen.json"
    script.write_text(
        f"import json, pathlib, sys\npathlib.Path({str(seen)!r}).write_text(json.dumps(sys.argv[1:]))\n"
        "raise ValueError(sys.argv)\n"
    )
    words = [word for n, template in enumerate(ARGUMENTS) for word in filled(template, "openai-key", f"/leak{n:04}x")]
    run = lab("watch", *WARM, "world_size=1", "--", script, *words)
    assert json.loads(seen.read_text()) == words and "ValueError" in run.result["findings"][0]["message"]
    assert call("report", run.path, "--output", run.path / "report.html")[0] == 0
    kubeflow = ("launcher=kubeflow", "kubeflow.image=lab", "kubeflow.volume_claim=c", "kubeflow.secret_name=s")
    assert (lab("watch", *kubeflow, "--", script, *words).passed().path / "trainjob.yaml").exists()
    files = [path for path in run.path.parent.rglob("*") if path.is_file() and path != seen]
    assert [path for path in files if b"leak0" in path.read_bytes()] == []


def test_a_secret_within_a_commands_line_of_shell(lab, tmp_path):
    script, seen = tmp_path / "train.py", tmp_path / "seen.txt"
    script.write_text(
        "import pathlib, sys, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        f"pathlib.Path({str(seen)!r}).write_text(sys.argv[2])\nraise ValueError('refused ' + sys.argv[2])\n"
    )
    run = lab("watch", "--", "bash", "-c", f"{sys.executable} {script} --api-key 'leak/0 of mine' --lr 0.1")
    assert seen.read_text() == "leak/0 of mine"
    assert run.result["findings"][0]["message"].endswith("ValueError: refused <secret api_key>")
    assert [path for path in run.path.rglob("*") if path.is_file() and b"leak/0" in path.read_bytes()] == []


def test_an_error_does_not_quote_a_secret():
    code, output = call("env.MY_TOKEN=a-long-secret", "steps=a-long-secret")
    assert code == 2 and "steps=<secret MY_TOKEN>" in output


def test_no_secret_reaches_a_run_folder_yet_the_ranks_have_them(lab, tmp_path, monkeypatch):
    secrets = ["typed-on-the-line", "inherited-value", "a-workloads-key", "in-a-url-1234"]
    monkeypatch.setenv("NCCL_AUTH_TOKEN", secrets[1])
    sweep = lab(
        *SPECIMENS,
        "workload=inspector",
        f"env.HF_TOKEN={secrets[0]}",
        f"workload.api_token={secrets[2]}",
        f"env.HTTPS_PROXY=http://me:{secrets[3]}@localhost",
        "workload.variable=HF_TOKEN,NCCL_AUTH_TOKEN",
        "-m",
    ).passed()
    assert [job.result["info"]["reversed"][::-1] for job in sweep.jobs] == secrets[:2]
    assert sweep.jobs[0].result["info"]["reversed_token"][::-1] == secrets[2]
    written = {path: path.read_text() for path in sweep.path.rglob("*") if path.is_file()}
    written["terminal"] = sweep.output + call("compare", sweep.path)[1]
    assert [(path, secret) for path, text in written.items() for secret in secrets if secret in text] == []
    assert "seen: <secret HF_TOKEN>" in written[sweep.path / "0" / "log_rank0.txt"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("num_pass", "4"), ("sig", "0.1"), ("attn_key", "fused"), ("eval_key", "validation"), ("auth", "basic")],
)
def test_a_setting_under_an_ambiguous_name_stays(name, value):
    data = {name: value, "args": [f"--{name}", value, f"--{name}={value}", f"x --{name} {value} data/{value}.jsonl"]}
    assert Secrets({}).hide(data) == data
    assert "x8Fq2" not in str(Secrets({}).hide([f"--{name}", "x8Fq2LmP0z"]))


@pytest.mark.parametrize("value", ["fused", "4711"])
@pytest.mark.parametrize("name", ["secret_key", "openai-key", "no_proxy_password", "hf-tokens", "OPENAIKEY", "db_pass"])
def test_anything_under_a_certain_name_is_hidden(name, value):
    data = {"args": [f"--{name}", value, "--api-keys", "a", value, "--lr", "1"], "SECRET_ID": value}
    data |= {"TOKEN_PER_USER": value, "line": f"python x.py --api-keys a {value} --lr 1"}
    parent = Secrets({})
    hidden = parent.hide(data)
    assert value not in str(hidden) and hidden["args"][-2:] == ["--lr", "1"] and parent.reveal(hidden) == data


def test_a_printed_secret_is_hidden_and_a_line_of_source_is_not():
    for text in ("api_key = abcd1234efgh", "password : hunter2xx", '{"api_key": 12345678}'):
        assert "<secret" in Secrets({}).scrub(text)
    for text in ("token = tokens[0]", "api_key = args.api_key", "password = getpass()", "token = 17"):
        assert Secrets({}).scrub(text) == text
