import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.secrets import Secrets, is_secret_name
from harness import SPECIMENS, call

HUB_TOKEN = "hf_" + "aB3" * 12


@pytest.mark.parametrize("name", ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "--hf-token"])
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name", ["TOKENIZERS_PARALLELISM", "tokenizer", "max_tokens", "--pad-token", "sort_key", "token_level"]
)
def test_ordinary_names(name):
    assert not is_secret_name(name)


@given(st.text("abcdefgXYZ0123456789", min_size=1, max_size=30).map(lambda text: f"Q{text}"))
def test_hidden_values_come_back_in_a_rank(value):
    data = {
        "env": {"MY_TOKEN": value, "HTTPS_PROXY": f"http://me:{value}@proxy:80", "PLAIN": "1"},
        "args": ["--api-key", value, f"--password={value}", "--lr", "0.1", HUB_TOKEN],
        "overrides": [f"++env.MY_TOKEN={value}", "steps=3"],
    }
    parent = Secrets({})
    hidden = parent.hide(data)
    assert value not in str(hidden) and HUB_TOKEN not in str(hidden)
    assert hidden["args"][3:5] == ["--lr", "0.1"]
    assert Secrets(parent.carriers()).reveal(hidden) == data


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
