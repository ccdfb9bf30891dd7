import dataclasses

import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.charts import drawn_charts
from ddp_lab.workloads.huggingface.chat import IGNORED
from ddp_lab.workloads.vlm.chunk_check import chunking_error
from ddp_lab.workloads.vlm.chunks import Chunked, encode
from ddp_lab.workloads.vlm.models import choose_attention, choose_what_trains
from ddp_lab.workloads.vlm.processors import load_config, load_processor, patch_counter, patches_in
from ddp_lab.workloads.vlm.settings import VlmSettings
from ddp_lab.workloads.vlm.share import judge_counts
from harness import usable

ROWS = drawn_charts(3, seed=0)  # of 2, 3 and 7 patches


@pytest.fixture(scope="module")
def processor():
    return load_processor(VlmSettings())


def build(name="tiny"):
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(load_config(VlmSettings(model=name)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LlavaOnevision", {}),
        ("LlavaNext", {"image_grid_pinpoints": [[224, 448], [448, 224], [448, 448], [672, 224]]}),
        ("Idefics3", {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 64}}),
        ("Idefics3", {"do_image_splitting": False}),
        ("Qwen2VL", {}),
        ("CLIP", {}),
    ],
)
@settings(max_examples=8)
@given(width=st.integers(30, 1000), height=st.integers(30, 1000))
@example(width=384, height=385)
def test_the_header_gives_the_processors_own_patch_count(name, options, width, height):
    image_processor = usable(getattr(transformers, f"{name}ImageProcessorPil"))(**options)
    made = image_processor(Image.new("RGB", (width, height)), return_tensors="pt")["pixel_values"]
    assert patch_counter(image_processor)(width, height) == patches_in(made)


def test_a_wrong_patch_count_fails_the_check():
    assert judge_counts(ROWS, [2, 3, 7], [2, 3, 7])[0]
    assert judge_counts(ROWS, [2, 4, 7], [2, 3, 7]) == (
        False,
        "drawn chart 1 was ranked with a patch count of 4, but the processor made 3.",
    )


def test_a_chunk_holds_its_own_images_and_is_padded_on_the_left(processor):
    chunk = encode(ROWS[1:], processor)
    assert chunk["pixel_values"].shape == (2, 7, 3, 384, 384)
    assert chunk["image_sizes"].tolist() == [[520, 310], [557, 800]]
    assert chunk["batch_num_images"].tolist() == [1, 1]
    assert chunk["attention_mask"][:, [0, -1]].tolist() == [[0, 1], [1, 1]]


def test_only_the_answer_and_its_end_of_turn_are_targets(processor):
    rows = [
        dataclasses.replace(ROWS[0], question="<image>\nIs it 42?", answer="42"),
        dataclasses.replace(ROWS[1], answer="très bas"),
    ]
    answers = [processor.tokenizer.decode(row[row != IGNORED]) for row in encode(rows, processor)["targets"]]
    assert answers == ["42<|end|>", "très bas<|end|>"]
    with pytest.raises(InvalidInput, match="drawn chart 0: the answer holds <image>"):
        encode([dataclasses.replace(ROWS[0], answer="<image>")], processor)


def test_the_losses_equal_those_from_the_whole_logits(processor):
    model, inputs = build(), encode(ROWS, processor)
    chunks, targets = [encode(ROWS[:2], processor), encode(ROWS[2:], processor)], inputs.pop("targets")
    labels = torch.nn.functional.pad(targets, (inputs["input_ids"].shape[1] - targets.shape[1], 0), value=IGNORED)
    own = model(**inputs, labels=labels)
    assert Chunked(model, "answer")(*chunks).item() == pytest.approx(own.loss.item(), rel=1e-5)
    assert Chunked(model, "probe")(*chunks).item() == pytest.approx(own.logits[:, -2:].mean().item(), rel=1e-4)


@pytest.mark.parametrize("objective", ["probe", "answer"])
def test_unequal_chunks_give_the_whole_batchs_gradient_and_wrong_pixels_do_not(processor, objective):
    model, whole = Chunked(build(), objective), encode(ROWS, processor)
    chunks = [encode(ROWS[:2], processor), encode(ROWS[2:], processor)]
    assert chunking_error(model, chunks, whole)[0] < 1e-4
    chunks[0]["pixel_values"] = chunks[0]["pixel_values"].flip(0)
    assert chunking_error(model, chunks, whole)[0] > 0.1


@pytest.mark.parametrize(("name", "millions"), [("llava-onevision-0.5b", 894), ("llava-onevision-7b", 8031)])
def test_the_shapes_have_the_published_sizes(name, millions):
    with torch.device("meta"):
        assert round(sum(p.numel() for p in build(name).parameters()) / 1e6) == millions


@pytest.mark.parametrize(
    ("device", "dtype", "installed", "expected"),
    [
        ("cuda", torch.bfloat16, True, "flash_attention_2"),
        ("cuda", torch.bfloat16, False, None),
        ("cuda", torch.float32, True, None),
        ("cpu", torch.bfloat16, True, None),
    ],
)
def test_flash_attention_is_taken_only_where_it_runs(device, dtype, installed, expected):
    assert choose_attention(torch.device(device), dtype, installed) == expected


@pytest.mark.parametrize(
    ("changes", "message"), [({"do_resze": False}, "Did you mean do_resize"), ({"size": "big"}, "does not work")]
)
def test_bad_settings_of_the_image_processor_are_refused(changes, message):
    with pytest.raises(InvalidInput, match=message):
        load_processor(VlmSettings(image_processor=changes))


@pytest.mark.parametrize("frozen", [True, False])
def test_a_frozen_tower_builds_no_graph_even_with_checkpointing(processor, frozen):
    model, chunk = build().train(), encode(ROWS[:1], processor)
    choose_what_trains(model, VlmSettings(freeze_vision=frozen, gradient_checkpointing=True))
    assert model.model.vision_tower(chunk["pixel_values"][0]).last_hidden_state.requires_grad != frozen
