"""The rule that tune follows, against the buckets that DDP really reduces."""

import gc

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_lab.analysis.tuning.layout import arrival_order, layout
from ddp_lab.core.job import ONE_BUCKET_MB
from ddp_lab.recorder.probe.gradients import GradientTimes

KIB = 2**10
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
# Whole multiples, so that buckets often hit their limit exactly; and around the default's first MiB.
layers = st.tuples(
    st.sampled_from([1, 64, 128, 256, 700, 1024, 1500]).map(KIB.__mul__),
    st.sampled_from(DTYPES[:1] * 3 + DTYPES),
    st.sampled_from(["dense"] * 5 + ["unused", "frozen", "twice", "sparse"]),
)
caps = st.sampled_from([0.001, 0.0625, 0.25, 0.3, 1, 2, 25])


@pytest.fixture(scope="module", autouse=True)
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    gc.collect()
    dist.destroy_process_group()


class Net(nn.Module):
    def __init__(self, specification, order):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Embedding(2, 4, sparse=True)
            if role == "sparse"
            else nn.ParameterList([nn.Parameter(torch.zeros(size // dtype.itemsize, dtype=dtype), role != "frozen")])
            for size, dtype, role in specification
        )
        roles = [role for _, _, role in specification]
        self.order = [i for i in order if roles[i] != "unused"] + [i for i in order if roles[i] == "twice"]

    def forward(self):
        total = torch.zeros(())
        for layer in (self.layers[i] for i in self.order):
            total = total + (layer(torch.tensor(0)) if isinstance(layer, nn.Embedding) else layer[0][:1]).sum().float()
        return total


def probed(net, options, own_caps_mb):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.autograd, "backward", torch.autograd.backward)  # the probe wraps it for good
        times, wrapper = GradientTimes(), DistributedDataParallel(net, bucket_cap_mb=ONE_BUCKET_MB, **options)
        times.follow(wrapper, own_caps_mb)
        for step in range(3):
            wrapper().backward()
            times.step_ended(step, measured=step == 2)
    (model,), (backward,) = times.models(), times.backwards()
    return model, arrival_order(model, backward.queued_ms[0])


def reduced_by_ddp(net, options):
    index = {parameter: i for i, parameter in enumerate(p for p in net.parameters() if p.requires_grad)}
    wrapper, buckets = DistributedDataParallel(net, **options), []

    def note(_state, bucket):
        buckets.append(tuple(index[parameter] for parameter in bucket.parameters()))
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    wrapper.register_comm_hook(None, note)
    for _ in range(3):
        buckets.clear()
        wrapper().backward()
    return tuple(buckets)


@pytest.mark.filterwarnings("ignore:You passed find_unused_parameters")
@settings(max_examples=80)
@given(
    data=st.data(),
    specification=st.lists(layers, min_size=1, max_size=12),
    find_unused=st.booleans(),
    static=st.booleans(),
    as_view=st.booleans(),
    asked=st.one_of(st.none(), caps, st.lists(caps, min_size=1, max_size=3)),
)
def test_the_predicted_layout_is_ddps_own(data, specification, find_unused, static, as_view, asked):
    roles = ["dense"] + [role for _, _, role in specification[1:]]
    if not (find_unused or static):
        roles = ["dense" if role == "unused" else role for role in roles]
    specification = [(size, dtype, role) for (size, dtype, _), role in zip(specification, roles, strict=True)]
    order = data.draw(st.permutations(range(len(specification))))
    options = {"find_unused_parameters": find_unused, "static_graph": static, "gradient_as_bucket_view": as_view}
    is_list = isinstance(asked, list)  # which only a script can ask for

    model, arrival = probed(Net(specification, order), options, asked if is_list else [])
    size = {"bucket_cap_mb_list" if is_list else "bucket_cap_mb": asked}
    assert layout(model, arrival, None if is_list else asked) == reduced_by_ddp(
        Net(specification, order), options | size
    )


@pytest.mark.parametrize(("find_unused", "lengths"), [(False, [1, 25, 2]), (True, [2, 25, 1])])
def test_null_is_not_25(find_unused, lengths):
    net, options = ([(2**20, torch.float32, "dense")] * 28, range(28)), {"find_unused_parameters": find_unused}
    model, arrival = probed(Net(*net), options, [])
    assert list(map(len, layout(model, arrival, None))) == lengths
    assert len(layout(model, arrival, 25)) == 2
    for cap in (None, 25):
        assert layout(model, arrival, cap) == reduced_by_ddp(Net(*net), options | {"bucket_cap_mb": cap})
