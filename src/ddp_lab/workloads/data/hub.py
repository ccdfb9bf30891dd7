"""Data sets that the `datasets` library finds: on the hub, in its cache or in a local folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ddp_lab.core.errors import InvalidInput, suggest
from ddp_lab.workloads.data.arrow_rows import arrow_rows
from ddp_lab.workloads.data.rows import Row
from ddp_lab.workloads.data.sources import CSV_SUFFIXES, JSON_SUFFIXES


def read_dataset(name: str, config: str | None, split: str, *, offline: bool) -> list[Row]:
    """Cells come as stored: an image is its bytes and path, not decoded."""
    import datasets

    with _explained(name, config, split, offline=offline), _network(offline=offline):
        if _is_saved(Path(name)):
            dataset = datasets.load_from_disk(name)
            if isinstance(dataset, dict):
                dataset = _pick_split(dataset, name, split)
        else:
            dataset = datasets.load_dataset(name, config, split=split)
        table = dataset.with_format("arrow")[:]
    return arrow_rows(table, f"{name} ({split})")


def text_files(folder: Path, config: str | None, split: str) -> list[Path]:
    """The files of a folder's split if all are CSV or JSON, else none."""
    import datasets

    if _is_saved(folder):
        return []
    with _explained(str(folder), config, split, offline=True), _network(offline=True):
        splits = datasets.load_dataset_builder(str(folder), config).config.data_files or {}
    suffixes = {Path(file).suffix.lower() for files in splits.values() for file in files}
    if not suffixes or not suffixes <= {*CSV_SUFFIXES, *JSON_SUFFIXES}:
        return []
    return [Path(file) for file in _pick_split(splits, str(folder), split)]


def _is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it, which `load_dataset` cannot read."""
    if (folder / "dataset_dict.json").is_file():
        return True
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _pick_split(splits: dict[str, Any], name: str, split: str) -> Any:
    if split not in splits:
        raise InvalidInput(
            f"workload.dataset_split={split} is not a split of {name}. {suggest(split, map(str, splits))}"
        )
    return splits[split]


@contextmanager
def _network(*, offline: bool) -> Iterator[None]:
    """`DownloadConfig(local_files_only=True)` still asks the hub about the name; these switches stop that."""
    import datasets.config
    import huggingface_hub.constants

    modules: list[Any] = [datasets.config, huggingface_hub.constants]
    previous = [module.HF_HUB_OFFLINE for module in modules]
    try:
        for module in modules:
            module.HF_HUB_OFFLINE = module.HF_HUB_OFFLINE or offline
        yield
    finally:
        for module, value in zip(modules, previous, strict=True):
            module.HF_HUB_OFFLINE = value


@contextmanager
def _explained(name: str, config: str | None, split: str, *, offline: bool) -> Iterator[None]:
    try:
        yield
    except (InvalidInput, MemoryError):
        raise
    except Exception as error:  # The library passes on whatever its HTTP client and its parsers raise.
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        if error.__cause__ is not None:
            cause += f" ({' '.join(str(error.__cause__).split())})"
        if "Unknown split" in cause or "instruction" in cause.lower():
            fix = f"Change workload.dataset_split={split}."
        elif any(words in cause for words in ("BuilderConfig", "Config name", "for config", "configurations")):
            fix = f"Change workload.dataset_config={config or 'null'}."
        elif Path(name).is_dir():
            fix = "Check the data files in that folder, or name one of them."
        elif offline:
            fix = "Check the name, or run once with workload.local_files_only=false to download it."
        else:
            fix = "Check the name, the network and, for a private data set, HF_TOKEN; or give a local file."
        raise InvalidInput(f"workload.dataset={name} could not be loaded: {cause}. {fix}") from None
