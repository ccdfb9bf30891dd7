"""Every use of torch's private API but those of the recorder's adapters, so that an upgrade has few files to check."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import dataloader

F = TypeVar("F", bound=Callable[..., Any])
_REDUCTIONS = {kind.value: name.lower() for name, kind in dist.ReduceOp.RedOpType.__members__.items()}

# Methods that the recorder wraps, as (class, name).
LOADER_NEXT = dataloader._BaseDataLoaderIter, "__next__"
LOADER_NEXT_INDICES = dataloader._BaseDataLoaderIter, "_next_index"
BATCH_BEGIN = dist.ProcessGroup, "_start_coalescing"
BATCH_END = dist.ProcessGroup, "_end_coalescing"

# Functions whose C++ callee waits for collectives, and the role that those have in the journal.
BACKWARD_FUNCTION = "_engine_run_backward"
WAITS_IN_CPP = {
    BACKWARD_FUNCTION: "gradient",
    "_pre_forward": "ddp",
    "_distributed_broadcast_coalesced": "ddp",
    "_sync_params_and_buffers": "ddp",
    "_verify_param_shape_across_processes": "ddp",
    "wait_tensor": "async",
}
FAILED = object()  # in place of the result of a call that raised an exception


class without_collectives(TorchDispatchMode):
    """Inside it a collective raises an exception, and is not issued."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"it calls the collective {func.overloadpacket}")
        return func(*args, **(kwargs or {}))


def cuda_sleep(cycles: int) -> None:
    """Keep the current CUDA stream busy, without blocking the host."""
    torch.cuda._sleep(cycles)


def bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    """Memory that torch does not own, as a tensor on `device`.

    The public `__cuda_array_interface__` would put a peer's memory on the peer's GPU, and each copy into it
    would then open a context there.
    """
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without keeping the allocator from handing it out again."""
    storage = tensor.untyped_storage()
    memory = bytes_at(storage.data_ptr(), storage.nbytes(), tensor.device).view(tensor.dtype)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def compile_in_place(module: torch.nn.Module, compiler: Callable[[Any], Any] | None = None) -> None:
    """Like module.compile(), which however compiles nothing if all the code is torch's own, as in a Sequential."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    module._compiled_call_impl = (compiler or torch.compile)(call)  # a copy of the module leaves this out


def tune_compiler_for_layers() -> None:
    """For a model whose layers are compiled one by one with `dynamic=True`: one graph for all layers and sizes."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    dynamo.optimize_ddp = False  # it would cut each layer at DDP's buckets, which overlap between layers anyway
    dynamo.specialize_float = True  # an epsilon is a constant
    shapes.use_duck_shape = False  # two sizes that are equal in the first batch need not stay so
    inductor.size_asserts = inductor.alignment_asserts = False  # the host is hardly faster than the GPU as it is
    # Else a norm's backward pass is compiled again when a batch first has more, or fewer, than 4096 tokens.
    if hasattr(inductor.triton, "mix_order_reduction_non_strict_mode"):
        inductor.triton.mix_order_reduction_non_strict_mode = True


def with_fixed_width(tensor: torch.Tensor) -> torch.Tensor:
    """The compiler is to take its last dimension for a constant, also under `dynamic=True`."""
    torch._dynamo.mark_static(tensor, tensor.dim() - 1)
    return tensor


def with_fixed_shape(tensor: torch.Tensor) -> torch.Tensor:
    """The same for all its dimensions, as it does for a parameter's."""
    torch._dynamo.mark_static(tensor)
    return tensor


def causal_flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bounds: tuple[torch.Tensor, torch.Tensor],
    longest: int,
    scale: float | None,
) -> torch.Tensor:
    """What torch.nn.attention.varlen calls, without its operator in Python, which costs the host 0.2 ms a layer.

    The `bounds` are the queries' and the keys'. Where an example has fewer queries, they are its last tokens'.
    """
    flash = torch.ops.aten._flash_attention_forward
    return flash(query, key, value, *bounds, longest, longest, 0.0, True, False, scale=scale)[0]


def is_compiler_error(error: Exception) -> bool:
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def around_compilations(begin: Callable[[], None], end: Callable[[], None]) -> None:
    """Call these around each compilation of a forward or backward graph, on the thread that compiles."""
    from torch._dynamo import callback_handler

    callback_handler.register_start_callback(lambda _arguments: begin())
    callback_handler.register_end_callback(lambda _arguments: end())


def time_every_ddp_iteration(model: DistributedDataParallel) -> None:
    model._set_ddp_runtime_logging_sample_rate(1)


def ddp_statistics(model: DistributedDataParallel) -> dict[str, Any]:
    """DDP's own statistics, with the times of the iteration that has just ended."""
    assert model.logger is not None
    model.logger.set_runtime_stats_and_log()  # DDP itself would do this in its next forward
    return model._get_ddp_logging_data()


def has_incomplete_reduction(model: DistributedDataParallel) -> bool:
    """Whether some gradients are ready while a bucket still waits for others."""
    try:
        model.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def is_joining(model: DistributedDataParallel) -> bool:
    return bool(model._join_config.enable)


def keep_own_comm_hook(model: DistributedDataParallel) -> None:
    """DDP takes only one comm hook, so let later registrations do nothing."""
    model.register_comm_hook = model._register_builtin_comm_hook = lambda *_, **__: None  # type: ignore[method-assign, assignment]


def bucketed_parameters(model: DistributedDataParallel) -> list[tuple[torch.Tensor, bool]]:
    """The parameters in the order of DDP's indices, and whether each has a sparse gradient."""
    return list(zip(*model._build_params_for_reducer(), strict=True))


def rebuilt_buckets(model: DistributedDataParallel) -> list[list[int]] | None:
    """The parameters' indices in each bucket, once DDP has sorted them by when their gradients come."""
    text = ddp_statistics(model).get("rebuilt_per_bucket_param_indices")
    return [[int(index) for index in bucket.split()] for bucket in text.split(",")] if text else None


def comm_hook_of(model: DistributedDataParallel) -> tuple[Callable[..., Any], object] | None:
    """The hook that was registered from Python, and its state."""
    return model._comm_hooks[-1] if model._comm_hooks else None


def has_compiled() -> bool:
    """Whether torch.compile has made a graph in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and utilities.counters["stats"]["unique_graphs"] > 0


def loss_scale_of(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """On its device, where `get_scale` would wait for it. None if the scaler is disabled."""
    return scaler._scale if scaler.is_enabled() else None


def loader_dataset(iterator: Any) -> Any:
    return iterator._dataset


def hidden_from_compiler(function: F, *, with_callees: bool) -> F:
    """Keep torch.compile from tracing `function`, without importing the compiler, which takes seconds."""
    frames = torch._C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]  # nor inline it
    function._torchdynamo_disable_msg = "ddp_lab's recorder"  # type: ignore[attr-defined]
    return function


def collective_operators() -> Iterator[tuple[str, list[str]]]:
    """The name of each c10d operator that takes a process group, and the names of its arguments."""
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and "." not in name:
            arguments = [argument.name for argument in getattr(torch.ops.c10d, name).default._schema.arguments]
            if "process_group" in arguments:
                yield name, arguments


def intercept_collectives(
    before: Mapping[str, Callable[[Any], Any]], after: Callable[[Any, Any], object]
) -> Callable[[], None]:
    """Around each named operator, call `before[name](arguments)` and `after(its value, result)`. Returns the undoing.

    Every call passes BackendSelect, also those that DDP makes from C++.
    """
    library = torch.library.Library("c10d", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(begin: Callable[[Any], Any], redispatch: Callable[..., Any]) -> Callable[..., Any]:
        def intercept(keys: Any, *arguments: Any, **options: Any) -> Any:
            value, result = begin(arguments), FAILED
            try:
                result = redispatch(keys & below, *arguments, **options)
                return result
            finally:
                after(value, result)

        return hidden_from_compiler(intercept, with_callees=True)

    for name, begin in before.items():
        redispatch = getattr(torch.ops.c10d, name).default._handle.redispatch_boxed
        library.impl(name, kernel(begin, redispatch), "BackendSelect", with_keyset=True)
    return library._destroy


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether a compiler is only tracing with it."""
    return tensor.is_meta or (type(tensor) is not torch.Tensor and hasattr(tensor, "fake_mode"))


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(boxed)


def unbox_work(boxed: Any) -> dist.Work | None:
    """None where NCCL ran the collective on the current stream, or has only queued it."""
    return dist.Work.unbox(boxed)


def reduction_name(reduction: Any) -> str:
    """Of a ReduceOp, boxed or not. Its hash is its kind's number, and takes a third of the time of its `op`."""
    is_boxed = type(reduction) is torch.ScriptObject
    return _REDUCTIONS.get(reduction._get_method("op")() if is_boxed else hash(reduction), "")


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call this once its graph has run, and before the callbacks queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def count_up(counts: list[torch.Tensor]) -> None:
    """Adds one to each, in a single launch."""
    torch._foreach_add_(counts, 1)


def version_of(tensor: torch.Tensor) -> int:
    """Rises with each change in place. An inference tensor has no counter, and cannot be changed in training."""
    return 0 if tensor.is_inference() else tensor._version
