"""Keeps a trial out of the user's experiment tracker, and off their remote storage."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddp_lab.recorder.imports import patch_module

_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "OFFLINE",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
_READING = ("GET", "HEAD", "OPTIONS", "CONNECT")
_READS_BY_POST = ("/paths-info/", "/latest/api/token", "/token")  # the Hugging Face Hub's listing, and logging in


def turn_off(scratch: Path) -> None:
    """The variables are for trackers that heed them. A script's own arguments would win, so those are replaced too."""
    mlflow_store = (scratch / "mlruns").as_uri()
    os.environ.update(_OFF | {"MLFLOW_TRACKING_URI": mlflow_store})
    for name in ("wandb", "swanlab"):
        patch_module(name, lambda module: _wrap(module, "init", _disabled))
    patch_module(
        "mlflow.tracking._tracking_service.utils",
        lambda module: vars(module).update(
            dict.fromkeys(("get_tracking_uri", "_resolve_tracking_uri"), lambda *_, **__: mlflow_store)
        ),
    )
    patch_module("http.client", lambda module: _wrap(module.HTTPConnection, "putrequest", _by_method))
    patch_module("aiohttp.client", lambda module: _wrap(module.ClientSession, "_request", _by_method))
    for name in ("httpx", "httpx2"):
        patch_module(name, lambda module: _wrap(module.Client, "send", _by_request))
        patch_module(name, lambda module: _wrap(module.AsyncClient, "send", _by_request))


def _wrap(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    if original := getattr(owner, name, None):
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: handler(original, *args, **kwargs)))


def _disabled(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return init(*args, **kwargs | {"mode": "disabled"})


def _by_method(send: Callable[..., Any], client: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    _refuse_upload(method, str(args[0] if args else kwargs))
    return send(client, method, *args, **kwargs)


def _by_request(send: Callable[..., Any], client: Any, request: Any, **kwargs: Any) -> Any:
    _refuse_upload(request.method, str(request.url))
    return send(client, request, **kwargs)


def _refuse_upload(method: str, url: str) -> None:
    path = url.partition("?")[0]
    if method.upper() not in _READING and not (_READS_BY_POST[0] in path or path.endswith(_READS_BY_POST[1:])):
        raise PermissionError(
            f"This is a trial run of ddp_lab, which must change nothing of yours, so it sends no HTTP {method}. "
            "Run the script with its uploads turned off."
        )
