"""Which transport NCCL chose for each connection. It has no call for that, so its log is read."""

import os
import re
import socket
from collections.abc import Mapping, MutableMapping
from pathlib import Path

# Channel 00/1 : 0[0] -> 1[0] [send] via NET/IB/0/GDRDMA, or ... 0[0] -> 1[1] via P2P/CUMEM
_CONNECTION = re.compile(r"Channel [\d/]+ *: (\d+)\[\w+\] -> (\d+)\[\w+\] (?:\[send\] )?via (.+)")


def ask_nccl_to_log(environ: MutableMapping[str, str], file: Path) -> None:
    """NCCL reads these once, before its first communicator."""
    if environ.get("NCCL_DEBUG", "").upper() != "TRACE":
        environ["NCCL_DEBUG"] = "INFO"
    if (topics := environ.get("NCCL_DEBUG_SUBSYS")) and not topics.startswith("^"):
        environ["NCCL_DEBUG_SUBSYS"] = f"{topics},INIT"
    environ.setdefault("NCCL_DEBUG_FILE", str(file).replace("%", "%%"))


def read_log(environ: Mapping[str, str]) -> str:
    fields = {"%%": "%", "%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid())}
    path = Path(re.sub("%[%hp]", lambda match: fields[match[0]], environ.get("NCCL_DEBUG_FILE", "")))
    return path.read_text(errors="replace") if path.is_file() else ""


def transports_from(rank: int, log: str) -> dict[int, set[str]]:
    """By peer, such as {"NET/IB/GDRDMA"}: without the devices' numbers, and without how buffers are shared."""
    found: dict[int, set[str]] = {}
    for source, target, route in _CONNECTION.findall(log):
        if int(source) == rank:
            parts = route.strip().partition(" comm ")[0].split("/")
            kept = [part for part in parts if not re.fullmatch(r"[\d()]+|Shared|direct|read", part)]
            found.setdefault(int(target), set()).add("/".join(kept))
    return found


def matches(expected: str, transport: str) -> bool:
    """Each part of `expected` begins a word of it: IB matches NET/IB/GDRDMA and NET/IBext_v8, but not Libfabric."""
    return all(re.search(rf"\b{re.escape(part)}", transport, re.IGNORECASE) for part in expected.split("/"))
