"""Connects torch to the process's Observer. Each patch calls the original as it was called, whatever happens."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from types import GeneratorType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from ddp_lab.core.frames import calling_line, raised_by_signal
from ddp_lab.distributed import torch_private
from ddp_lab.distributed.instant import Instant
from ddp_lab.distributed.torch_private import FAILED, hidden_from_compiler
from ddp_lab.recorder import threads, user_metrics
from ddp_lab.recorder.adapters import ADAPTERS
from ddp_lab.recorder.collectives import Call
from ddp_lab.recorder.imports import after_import
from ddp_lab.recorder.logbook import write_logged
from ddp_lab.recorder.observer import Observer
from ddp_lab.recorder.operators import Signature
from ddp_lab.recorder.parallelism import Adapter
from ddp_lab.recorder.python_groups import Method, methods_of

_QUESTIONS = ("purpose", "models", "shard_of", "model_ranks", "replicas")  # for which an adapter reads its framework
_observer: Observer | None = None
_installed: ExitStack | None = None  # undoes the patches
_frameworks: list[tuple[Any, str]] = []  # each adapter's class, with its modules that are imported
_adapters: dict[type, Adapter] = {}  # the observer's
_python_groups: set[type] = set()
_python_works: set[type] = set()  # whose wait is patched


def attach(observer: Observer | None) -> None:
    global _observer
    _observer = observer
    _adapters.clear()
    for kind, _ in _frameworks:
        if kind.is_always_asked:
            _tell(_adapter_of, kind)
    if _installed is None:
        hidden_from_compiler(_tell, with_callees=True)
        os.register_at_fork(after_in_child=lambda: attach(None))  # a data-loader worker is no rank
        user_metrics.send_to(functools.partial(_tell, write_logged))
        _install()
        for kind in ADAPTERS:
            for module in kind.modules:
                after_import(module, functools.partial(_framework_imported, kind, module))


def follow(group: dist.ProcessGroup) -> None:
    """See the collectives of this group and its like, also if its class is written in Python."""
    if type(group) not in _python_groups:
        _python_groups.add(type(group))
        _patch_group(type(group))


def follow_ranges() -> None:
    """Tell the observer's `trace` of the profiler's ranges."""
    _patch(torch.autograd.profiler.record_function, "__exit__", after=_range_closed)


@contextmanager
def removed() -> Iterator[None]:
    """Leave torch exactly as it was for a while, to measure what recording costs."""
    assert _installed is not None
    _installed.close()
    try:
        yield
    finally:
        _install()


def _tell(action: Callable[..., Any], *arguments: Any) -> Any:
    """Call `action(observer, *arguments)`, if anything is being recorded."""
    observer = _observer
    if observer is None:
        return None
    if observer.recorder.journal.broken:
        observer.recorder.progress += 1  # the heartbeat must still show that the job is alive
        if observer.trace:
            observer.trace.abandon()
        return None
    try:
        return action(observer, *arguments)
    except (Exception, KeyboardInterrupt) as error:
        return observer.recorder.failed(action, error)


def _patch(
    owner: Any, name: str, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
) -> None:
    """Around each call, run `before(observer, args, kwargs)` and `after(observer, args, before's value, result)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        value, result = _tell(before, args, kwargs) if before else None, FAILED
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            if after:
                _tell(after, args, value, result)

    setattr(owner, name, hidden_from_compiler(patched, with_callees=False))
    assert _installed is not None
    _installed.callback(setattr, owner, name, original)


def _install() -> None:
    global _installed
    _installed = ExitStack()
    begins = {
        name: functools.partial(_tell, Observer.collective_begins, Signature(name, arguments))
        for name, arguments in torch_private.collective_operators()
    }
    issued = functools.partial(_tell, Observer.collective_issued)
    _installed.callback(torch_private.intercept_collectives(begins, issued))
    _patch(dist.Work, "wait", _waiting, _waited)
    _patch(*torch_private.BATCH_BEGIN, after=lambda observer, *_: observer.collectives.batch_begins())
    _patch(*torch_private.BATCH_END, after=lambda observer, _args, _, work: observer.collectives.batch_ended(work))
    _patch(threading.Thread, "start", lambda _, args, _kwargs: threads.note_origin(args[0]))
    _patch(Future, "__init__", lambda _, args, _kwargs: threads.note_origin(args[0]))
    _patch(Future, "set_running_or_notify_cancel", lambda _, args, _kwargs: threads.task_begins(args[0]))
    _python_works.clear()
    for group_class in _python_groups:
        _patch_group(group_class)

    for kind, module in _frameworks:
        _patch_framework(kind, module)
    _patch(torch.autograd, "backward", _backward_begins, _backward_ended)

    for register, hook in (
        (register_optimizer_step_pre_hook, _optimizer_begins),
        (register_optimizer_step_post_hook, _optimizer_ended),
    ):
        _installed.enter_context(register(hidden_from_compiler(hook, with_callees=True)))
    _patch(torch.amp.GradScaler, "update", after=_scaler_updated)
    _patch(torch.amp.GradScaler, "unscale_", _unscaling)  # not `scale`, which may be part of a compiled graph
    _patch(torch.amp.GradScaler, "step", _unscaling)

    _patch(DataLoader, "__iter__", _epoch_begins, lambda observer, _args, phase, _: observer.loading_ended(phase))
    _patch(*torch_private.LOADER_NEXT, lambda observer, *_: observer.loading_begins(), _batch_loaded)
    _patch(*torch_private.LOADER_NEXT_INDICES, after=_indices_drawn)

    _patch(torch.cuda.CUDAGraph, "capture_begin", before=lambda observer, *_: _set_capturing(observer, True))
    _patch(torch.cuda.CUDAGraph, "capture_end", after=lambda observer, *_: _set_capturing(observer, False))


def _framework_imported(kind: Any, module: str) -> None:
    # A version without the expected names gets no adapter. Its collectives are then recorded as the script's own.
    with suppress(AttributeError):
        _patch_framework(kind, module)
        _frameworks.append((kind, module))
        if kind.is_always_asked:
            _tell(_adapter_of, kind)


def _adapter_of(observer: Observer, kind: Any) -> Adapter:
    if kind not in _adapters:
        _adapters[kind] = Adapter()  # which stands in, as if retired, if the other cannot be made
        if adapter := _or_retire(observer, _adapters[kind], kind, observer):
            _adapters[kind] = adapter
            observer.adapters.append(adapter)
            for name in _QUESTIONS:
                setattr(adapter, name, functools.partial(_answer, observer, adapter, name))
    return _adapters[kind]


def _or_retire(observer: Observer, adapter: Adapter, action: Callable[..., Any], *arguments: Any) -> Any:
    """A framework's private names may be others in another version. The recording then goes on without its adapter."""
    try:
        result = action(*arguments)
        return list(result) if type(result) is GeneratorType else result
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if raised_by_signal(error):
            raise
        observer.retire(adapter)
        return None


def _answer(observer: Observer, adapter: Adapter, name: str, *arguments: Any) -> Any:
    answer = _or_retire(observer, adapter, getattr(type(adapter), name), adapter, *arguments)
    return answer if adapter in observer.adapters else getattr(Adapter(), name)(*arguments)


def _patch_framework(kind: Any, module: str) -> None:
    def on_adapter(action: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(action)
        def act(observer: Observer, *arguments: Any) -> Any:
            adapter = _adapter_of(observer, kind)
            return _or_retire(observer, adapter, action, adapter, *arguments) if adapter in observer.adapters else None

        return act

    patches = kind.patches(sys.modules[module])
    for owner, name, *_ in patches:
        getattr(owner, name)  # all or none
    for owner, name, before, after in patches:
        _patch(owner, name, before and on_adapter(before), after and on_adapter(after))


def _patch_group(group_class: type) -> None:
    for method in methods_of(group_class):
        _patch(group_class, method.name, functools.partial(_method_begins, method), _method_returned)


def _method_begins(method: Method, observer: Observer, args: Any, kwargs: Any) -> Call | None:
    return observer.collective_begins(method.signature, method.as_operator(args, kwargs))


def _method_returned(observer: Observer, _args: Any, call: Call | None, work: Any) -> None:
    if call is None:
        return
    if work is not None and work is not FAILED and type(work) not in _python_works:
        _python_works.add(type(work))
        if type(work).wait is not dist.Work.wait:
            _patch(type(work), "wait", _waiting, _waited)
    observer.collective_issued(call, work)


def _waiting(observer: Observer, args: Any, kwargs: Any) -> Instant | None:
    has_timeout = args[1] if len(args) > 1 else kwargs.get("timeout")
    observer.collectives.awaited[threading.get_ident()] = None if has_timeout else args[0]
    return observer.waits.begin()


def _waited(observer: Observer, args: Any, began: Instant | None, result: Any) -> None:
    observer.waits.end(began)
    observer.collectives.awaited.pop(threading.get_ident(), None)
    if result is not FAILED:
        observer.collectives.waited(args[0])


def _backward_begins(observer: Observer, args: Any, kwargs: Any) -> Any:
    roots = args[0] if args else kwargs.get("tensors")
    observer.backward_begins(roots)
    return roots


def _backward_ended(observer: Observer, _args: Any, roots: Any, result: Any) -> None:
    observer.backward_ended(roots, result is not FAILED)


def _optimizer_begins(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    _tell(Observer.optimizer_begins, optimizer)


def _optimizer_ended(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    _tell(Observer.update_ended, optimizer)


def _scaler_updated(observer: Observer, args: Any, _value: None, _result: Any) -> None:
    if args[0].is_enabled():
        observer.scaler_updated()


def _range_closed(observer: Observer, args: Any, _value: None, _result: Any) -> None:
    if observer.trace:
        observer.trace.range_closed(args[0].name)


def _unscaling(observer: Observer, args: Any, _kwargs: Any) -> None:
    if observer.figures and (scale := torch_private.loss_scale_of(args[0])) is not None:
        observer.figures.loss_scaled(scale)


def _epoch_begins(observer: Observer, args: Any, _kwargs: Any) -> str | None:
    observer.epochs.began(args[0], calling_line())
    return observer.loading_begins()


def _batch_loaded(observer: Observer, args: Any, phase: str | None, result: Any) -> None:
    observer.loading_ended(phase)
    if result is not FAILED:
        observer.epochs.served(torch_private.loader_dataset(args[0]))
        if phase is not None:
            observer.offer_inputs(result)


def _indices_drawn(observer: Observer, args: Any, _value: None, result: Any) -> None:
    observer.epochs.drew(torch_private.loader_dataset(args[0]), result)


def _set_capturing(observer: Observer, capturing: bool) -> None:
    with observer.device.lock:
        observer.device.capturing = capturing
