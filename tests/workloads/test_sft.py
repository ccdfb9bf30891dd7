import itertools
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.conversations import Conversation
from ddp_lab.workloads.sft.batches import deal
from ddp_lab.workloads.sft.examples import IGNORED, tokenize
from ddp_lab.workloads.sft.layouts import padded
from ddp_lab.workloads.sft.loss import next_token_loss
from ddp_lab.workloads.sft.models import byte_tokenizer
from ddp_lab.workloads.sft.shapes import SHAPES

SFT = ("workload=sft", "steps=3", "warmup_steps=1")


def chat(*texts):
    turns = zip(itertools.cycle(("user", "assistant")), texts)
    return Conversation(tuple({"role": role, "content": text} for role, text in turns), "here:1")


def learned(tokenizer, conversation, max_length=512):
    (example,) = tokenize([conversation], tokenizer, max_length)
    return tokenizer.decode(example.targets[example.targets != IGNORED].tolist())


def test_only_the_answers_and_their_end_of_turn_are_learned():
    tokenizer = byte_tokenizer()
    assert tokenizer.pad_token == "<|end|>"
    assert learned(tokenizer, chat("2+2? Say 4", "4", "naïve?", "oui, très")) == "4<|end|>oui, très<|end|>"


def test_without_a_template_a_plain_one_is_used():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    assert learned(tokenizer, chat("2+2?", "Assistant")) == "Assistant<|end|>"


def test_a_template_that_rewrites_earlier_turns():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]<think>{% endif %}"
    )
    assert learned(tokenizer, chat("q", "a", "r", "b")) == "a<|end|>b<|end|>"


def test_a_template_that_refuses_a_row_names_it():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('no such role') }}"
    with pytest.raises(InvalidInput, match=r"here:1: .* no such role"):
        learned(tokenizer, chat("q", "a"))


def test_the_loss_equals_transformers_own_and_ignores_padding():
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["tiny"]))
    examples = tokenize([chat("a long question", "an answer"), chat("q", "a")], byte_tokenizer(), 64)
    data = padded(examples, pad_id=257, length=None)
    labels = data["targets"].roll(1, dims=1)
    theirs = model(input_ids=data["input_ids"], attention_mask=data["attention_mask"], labels=labels).loss
    assert sum(example.label_count for example in examples) == len("an answer") + len("a") + 2
    torch.testing.assert_close(next_token_loss(model, **data), theirs)
    torch.testing.assert_close(next_token_loss(model, **padded(examples, pad_id=257, length=64)), theirs)


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 4), st.integers(0, 9))
def test_each_epoch_deals_every_row_once(rows, batch_size, world_size, seed):
    hands = [deal(rows, batch_size, rank, world_size, seed) for rank in range(world_size)]
    stream = [row for _ in range(2 * rows) for hand in hands for row in next(hand)]
    first, second = stream[:rows], stream[rows : 2 * rows]
    assert sorted(first) == sorted(second) == list(range(rows))
    assert first != second or rows < 10


def test_the_default_run_learns_and_sums_up(lab):
    run = lab("workload=sft", "workload.learning_rate=3e-3", "workload.log_every=5").passed()
    metrics, steps = run.result["metrics"], run.steps()
    assert steps[-1]["loss"] < steps[0]["loss"] - 1
    assert (metrics["total_steps"], metrics["global_batch_samples"], metrics["parameter_count"]) == (23, 4, 119104)
    assert 0 < metrics["padding_percent"] < 50 and metrics["tokens_per_s"] > 50 * metrics["samples_per_s"]
    for text in (run.output, (run.path / "log_rank0.txt").read_text()):
        assert "step 15/23" in text and "step 14/23" not in text


def test_padding_and_workers_change_no_loss(lab):
    plain = lab(*SFT).passed()
    full = lab(*SFT, "workload.padding=max_length", "workload.num_workers=2").passed()
    assert [s["loss"] for s in full.steps()] == pytest.approx([s["loss"] for s in plain.steps()], rel=1e-5)
    assert {step["tokens"] + step["padding_tokens"] for step in full.steps()} == {2 * 512}


def write_rows(path, *rows):
    path.write_text("".join(json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in rows))
    return f"workload.dataset={path}"


def test_a_row_without_a_label_is_reported_and_gives_no_nan(lab, tmp_path):
    dataset = write_rows(tmp_path / "rows.jsonl", ("1+1?", 2), ("long " * 40, 3), ("2+2?", "four " * 40))
    run = lab(*SFT, dataset, "workload.max_seq_length=64", "workload.batch_size=1").passed()
    metrics = run.result["metrics"]
    assert (metrics["dataset_rows"], metrics["truncated_rows"], metrics["unlabelled_rows"]) == (3, 2, 1)
    assert "rows.jsonl:2" in run.result["notes"][0]
    assert all(math.isfinite(step["loss"]) for step in run.steps())


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    config = AutoConfig.for_model("gpt2", n_layer=1, n_embd=32, n_head=2, vocab_size=258, n_positions=300)
    model = AutoModelForCausalLM.from_config(config)
    torch.nn.init.constant_(model.transformer.ln_f.weight, 100.0)  # a loss that random weights would not give
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def test_a_model_from_a_folder_or_its_shape_alone(lab, saved_model):
    whole = lab(*SFT, f"workload.model={saved_model}").passed()
    assert whole.steps()[0]["loss"] > 10 and whole.check("gradient_matches")["passed"]  # GPT-2 has dropout
    for overrides in (
        [f"workload.model={saved_model}", "workload.random_weights=true"],
        [f"workload.model={saved_model}/config.json"],
    ):
        shape = lab(*SFT, *overrides).passed()
        assert shape.steps()[0]["loss"] == pytest.approx(math.log(258), abs=0.3)
        assert shape.result["metrics"]["parameter_count"] == whole.result["metrics"]["parameter_count"]


@pytest.mark.parametrize(("name", "parameters"), [("smollm2-135m", 134_515_008), ("qwen2.5-1.5b", 1_543_714_304)])
def test_the_shapes_have_the_published_sizes(name, parameters):
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name])).num_parameters() == parameters


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("workload.max_seq_length=4", "cuts every row off"),
        ("workload.model=nobody/nothing workload.local_files_only=true", "nobody/nothing cannot be loaded"),
        ("workload.model={model} workload.padding=max_length", "more than the 300 positions"),
        ("workload.model={folder}/small.json", "has only 100"),
        ("workload.dataset={folder}/torn.jsonl", "torn.jsonl:2"),
    ],
)
def test_bad_input_is_invalid(lab, tmp_path, saved_model, overrides, expected):
    (tmp_path / "torn.jsonl").write_text('{"question": "q", "answer": "a"}\n{"question": "r\n')
    (tmp_path / "small.json").write_text(json.dumps({**SHAPES["tiny"], "vocab_size": 100}))
    outcome = lab(*SFT, *overrides.format(model=saved_model, folder=tmp_path).split())
    assert (outcome.code, outcome.result["status"]) == (2, "invalid")
    assert expected in outcome.result["error"] and "Traceback" not in outcome.output
