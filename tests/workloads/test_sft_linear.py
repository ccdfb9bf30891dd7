"""What compile=true does to linear layers under a GPU's autocast, as far as a CPU can show it."""

import copy
import runpy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ddp_lab.workloads.sft.fast.linear import replace_linear_layers
from ddp_lab.workloads.sft.fast.one_pass import AdamW
from ddp_lab.workloads.sft.fast.places import offering
from ddp_lab.workloads.sft.fast.tied import join_tied_gradients
from ddp_lab.workloads.sft.shapes import SHAPES
from harness import FIXTURES


@pytest.fixture(scope="module", autouse=True)
def widening():
    yield runpy.run_path(str(FIXTURES / "lab" / "widening_on_cpu.py"))["install"]()


def gradients(model, forward):
    with torch.autocast("cpu"):
        loss = forward(model).float().square().mean()
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def assert_close(found, expected):
    floor = 1e-3 * max(gradient.norm() for gradient in expected)
    assert max((f - e).norm() / e.norm().clamp(min=floor) for f, e in zip(found, expected, strict=True)) < 0.02


def replaced(model):
    model = copy.deepcopy(model)
    replace_linear_layers(model, ask_for_places=True)
    return model


def test_a_gradient_is_written_to_its_place_and_a_second_use_adds_to_it():
    torch.manual_seed(0)
    plain, inputs = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.randn(2, 5, 8)
    plain.append(plain[1])
    model = replaced(plain)
    places = {name: torch.full_like(p, torch.nan) for name, p in model.named_parameters()}
    with offering(dict(model.named_parameters()), places):
        found = gradients(model, lambda model: model(inputs))
    assert_close(found, gradients(plain, lambda model: model(inputs)))
    assert found[0].data_ptr() == places["0.weight"].data_ptr()
    assert gradients(model, lambda model: model(inputs))[0].data_ptr() != places["0.weight"].data_ptr()


def test_the_rounded_weights_follow_a_change_and_stay_out_of_a_copy():
    model, inputs = torch.nn.Linear(8, 8, bias=False), torch.ones(8)
    optimizer = AdamW(model.parameters(), 0.1, [model.weight], torch.bfloat16)
    replace_linear_layers(model)
    model.rounded = optimizer.rounded[model.weight]
    model.weight.detach().fill_(2)
    with torch.autocast("cpu"):
        assert copy.deepcopy(model)(inputs)[0] == 16 and model(inputs)[0] != 16
        optimizer.refresh_rounded()
        assert model(inputs)[0] == 16


def test_what_the_kernel_cannot_take_gets_torchs_update_and_counts_for_the_norm():
    torch.manual_seed(0)
    ours = torch.nn.Linear(3, 5)
    theirs = copy.deepcopy(ours)
    optimizers = (
        AdamW(ours.parameters(), 0.1, [ours.weight], torch.bfloat16),
        torch.optim.AdamW(theirs.parameters(), 0.1),
    )
    for inputs in torch.randn(3, 3):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            model(inputs).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    norm = torch.nn.utils.get_total_norm([p.grad for p in theirs.parameters()])
    torch.testing.assert_close(optimizers[0].gradient_norm, norm)


@pytest.mark.parametrize("changes", [{}, {"pad_token_id": 3}, {"tie_word_embeddings": False}], ids=str)
def test_a_tied_embeddings_gradient_is_added_in_the_heads_place(changes):
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["tiny"] | changes))
    plain.get_input_embeddings().weight.data.normal_(std=0.02)  # also the pad token's row
    model, tokens = replaced(plain), torch.tensor([[1, 3, 3, 7], [7, 1, 2, 3]])
    join_tied_gradients(model)
    head = {"head": model.get_output_embeddings().weight}
    with offering(head, {"head": (place := torch.empty_like(head["head"]))}):
        found, expected = (gradients(m, lambda m: m(tokens).logits) for m in (model, plain))
    assert_close(found, expected)
    assert place.data_ptr() in [gradient.data_ptr() for gradient in found]
    assert list(map(type, copy.deepcopy(model).modules())) == list(map(type, plain.modules()))
