"""mode=sizes: a row for each collective, dtype and size, and a line fitted through each collective's rows."""

from __future__ import annotations

import statistics
from collections import Counter
from itertools import groupby, product
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ddp_lab.core.errors import Unsupported
from ddp_lab.core.phrases import counted, ranks_phrase
from ddp_lab.training.context import Context
from ddp_lab.workloads.collectives.operations import REDUCING, SHARED_AMONG_RANKS, Operations, bus_factor, can_send
from ddp_lab.workloads.collectives.patterns import Patterns
from ddp_lab.workloads.collectives.sizes import fit_line
from ddp_lab.workloads.collectives.timing import from_all_ranks, time_us

if TYPE_CHECKING:
    from ddp_lab.workloads.collectives import Collectives

Row = dict[str, Any]


def sweep_sizes(study: Collectives, ctx: Context) -> None:
    chosen = study.dtype or ctx.precision.parameters
    rows: list[Row] = []
    lacking: list[str] = []
    wrong_on: Counter[int] = Counter()
    for op, name in product(study.ops, dict.fromkeys([chosen] if isinstance(chosen, str) else chosen)):
        dtype = getattr(torch, name)
        operations = Operations(Patterns(ctx.world_size, ctx.device, dtype), ctx.rank, study.redop, study.root)
        if obstacle := _obstacle(ctx, operations, op):
            lacking.append(f"{op} of {name} cannot run here: {obstacle}")
            continue
        unit = dtype.itemsize * (ctx.world_size if op in SHARED_AMONG_RANKS else 1)
        for count in dict.fromkeys(max(1, size // unit) for size in study.sizes(ctx.device.type)):
            trial = getattr(operations, op)(count)
            # Checked after the timed calls, when the library has settled on its algorithm and buffers.
            times, wrongs = zip(
                *from_all_ranks(ctx, (time_us(ctx, trial.call, dist.barrier), trial.count_wrong())), strict=True
            )
            del trial
            wrong_on += dict(enumerate(wrongs))
            algbw = count * unit / max(times) / 1e3
            rows.append(
                {
                    "op": op,
                    "size_bytes": count * unit,
                    "count": count,
                    "type": name,
                    "redop": study.redop if op in REDUCING else "none",
                    "root": study.root if op == "broadcast" else -1,
                    "time_us": max(times),
                    "algbw_gbps": algbw,
                    "busbw_gbps": algbw * bus_factor(op, ctx.world_size),
                    "wrong": sum(wrongs),
                }
            )
            if ctx.rank == 0:  # row by row, so that a hang at one size leaves those before it
                ctx.add_table("collectives", rows)
    if not rows:
        raise Unsupported(f"{lacking[0]} Use another workload.op, workload.dtype or backend.")
    if ctx.rank == 0:
        for note in lacking:
            ctx.add_note(note)
        _report(ctx, rows, wrong_on)


def _obstacle(ctx: Context, operations: Operations, op: str) -> str | None:
    if op == "send_recv" and ctx.world_size == 1:
        return "there is no other rank."
    if op == "send_recv" and not can_send(ctx.device):
        return "gloo cannot send a GPU's tensors."
    try:
        getattr(operations, op)(1).call()
    except IndexError:  # from the table of types in torch's own MPI backend
        return "the backend has no such type."
    except RuntimeError as error:
        if "support" in str(error).lower():
            return f"the backend lacks it ({str(error).splitlines()[0]})."
        raise
    return None


def _report(ctx: Context, rows: list[Row], wrong_on: Counter[int]) -> None:
    detail = f"Every element is right on every rank, in {counted(len(rows), 'row')}."
    if wrong := [row for row in rows if row["wrong"]]:
        detail = (
            f"{counted(wrong_on.total(), 'wrong element')} on {ranks_phrase(wrong_on)}, first in "
            f"{wrong[0]['op']} of {wrong[0]['size_bytes']:,} bytes of {wrong[0]['type']}."
        )
    ctx.add_check("values_right", not wrong, detail)
    rates = [row["busbw_gbps"] for row in rows]
    ctx.add_metrics(busbw_gbps_max=max(rates), busbw_gbps_mean=statistics.fmean(rates))

    varying = [key for key in ("op", "type") if len({row[key] for row in rows}) > 1]
    fits = []
    for (op, dtype), group in groupby(rows, key=lambda row: (row["op"], row["type"])):
        own = list(group)
        if line := fit_line([row["size_bytes"] for row in own], [row["time_us"] for row in own]):
            busbw = line.gbps * bus_factor(op, ctx.world_size)
            fits.append(
                {"op": op, "type": dtype, "latency_us": line.latency_us, "algbw_gbps": line.gbps, "busbw_gbps": busbw}
            )
            prefix = "".join(f"{own[0][key]}_" for key in varying)
            ctx.add_metrics(**{f"{prefix}latency_us": line.latency_us, f"{prefix}bandwidth_gbps": line.gbps})
    if fits:
        ctx.add_table("fit", fits)
