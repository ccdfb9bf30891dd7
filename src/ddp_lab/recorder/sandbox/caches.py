"""The caches that a trial may really fill. A variable may name a folder that also holds the user's checkpoints."""

import os
from contextlib import suppress

_OWN = "ddp_lab-cache"
_OF_THE_HUB = ("models--", "datasets--", "spaces--", "kernels--", ".locks/")
_OF_THE_HUB_TOO = ("blobs", "version.txt", "version_diffusers_cache.txt", "CACHEDIR.TAG")


def move_code_caches(outer_tmp: str) -> list[str]:
    """Compilers write outside Python. Each gets a folder of the lab's own inside its cache. Returns those folders."""
    home = os.path.expanduser("~")
    defaults = {
        "HF_MODULES_CACHE": f"{_hf_home()}/modules",
        "PYTORCH_KERNEL_CACHE_PATH": f"{_cache_home()}/torch/kernels",
        "TORCH_EXTENSIONS_DIR": f"{_cache_home()}/torch_extensions",
        "TORCHINDUCTOR_CACHE_DIR": f"{outer_tmp}/torchinductor_{os.environ.get('USER', os.getuid())}",
        "TRITON_CACHE_DIR": f"{home}/.triton",
        "CUDA_CACHE_PATH": f"{home}/.nv",
    }
    for variable, default in defaults.items():
        path = _folder(variable, default)
        os.environ[variable] = path if os.path.basename(path) == _OWN else os.path.join(path, _OWN)
        with suppress(OSError):
            os.makedirs(os.environ[variable], exist_ok=True)
    return [os.environ[variable] for variable in defaults]


def open_hub_cache() -> dict[str, list[str]]:
    """The Hugging Face Hub's folder, if it holds nothing else, and how the paths of its downloads begin."""
    os.environ["HF_HUB_DISABLE_XET"] = "1"  # it writes outside Python, so it could download to no other folder
    hub = _folder("HF_HUB_CACHE", f"{_hf_home()}/hub")
    with suppress(OSError):
        os.makedirs(hub, exist_ok=True)
        if all(f"{name}/".startswith(_OF_THE_HUB) or name in _OF_THE_HUB_TOO for name in os.listdir(hub)):
            return {hub: [f"{hub}/{start}" for start in _OF_THE_HUB]}
    return {}


def _cache_home() -> str:
    return _folder("XDG_CACHE_HOME", "~/.cache")


def _hf_home() -> str:
    return _folder("HF_HOME", f"{_cache_home()}/huggingface")


def _folder(variable: str, default: str) -> str:
    return os.path.realpath(os.path.expanduser(os.environ.get(variable) or default))
