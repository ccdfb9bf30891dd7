"""mode=pairwise and mode=acceptance: times each link and each device, and reports the verdict."""

import os
import socket
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist

from ddp_lab.distributed.matmul_rate import matmul_tflops
from ddp_lab.training.context import Context
from ddp_lab.workloads.collectives import transport
from ddp_lab.workloads.collectives.fleet import Bout, Fleet, Link
from ddp_lab.workloads.collectives.operations import Operations, can_send
from ddp_lab.workloads.collectives.patterns import Patterns
from ddp_lab.workloads.collectives.timing import from_all_ranks, time_us
from ddp_lab.workloads.collectives.verdict import Verdict

_LINKS_SHOWN = 32


def examine_fleet(ctx: Context, size: int, *, with_devices: bool) -> None:
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()  # as --exclude wants it
    verdict = Verdict(Fleet(from_all_ranks(ctx, (host, ctx.local_rank))), ctx.job.expect)
    if with_devices:
        _examine_devices(ctx, verdict)
    _examine_links(ctx, verdict, size)
    if ctx.rank == 0:
        conclusion = verdict.conclusion(all(check.passed is not False for check in ctx.report.checks))
        for check in verdict.checks:
            ctx.add_check(check.name, check.passed, check.detail)
        ctx.add_info(exclude_hosts=sorted(verdict.excluded))
        ctx.add_note(conclusion)


def _examine_devices(ctx: Context, verdict: Verdict) -> None:
    on_gpu, hosts = ctx.device.type == "cuda", verdict.fleet.host_of
    has_bf16 = on_gpu and torch.cuda.get_device_capability(ctx.device) >= (8, 0)
    dtype = ctx.job.expect.tflops_dtype or ("bfloat16" if has_bf16 else "float16" if on_gpu else "float32")
    identity = str(torch.cuda.get_device_properties(ctx.device).uuid) if on_gpu else hosts[ctx.rank]
    devices = from_all_ranks(ctx, identity)

    def measure(ranks: Iterable[int]) -> dict[int, float]:
        rate = matmul_tflops(ctx.device, getattr(torch, dtype), 1.0 if on_gpu else 0.3) if ctx.rank in ranks else None
        ctx.wait_for_all()  # asleep, where a collective would spin on a core or on the GPU
        return {rank: rate for rank, rate in enumerate(from_all_ranks(ctx, rate)) if rate is not None}

    tflops = measure({devices.index(device) for device in devices})
    if suspects := verdict.slow_devices(tflops):
        tflops |= {rank: max(rate, tflops[rank]) for rank, rate in measure(suspects).items()}
    verdict.judge_devices(tflops)
    if ctx.rank == 0:
        rows = [{"host": hosts[rank], "rank": rank, "type": dtype, "tflops": rate} for rank, rate in tflops.items()]
        ctx.add_table("devices", rows)
        ctx.add_metrics(matmul_tflops_min=min(tflops.values()))


def _examine_links(ctx: Context, verdict: Verdict, size: int) -> None:
    rounds = verdict.fleet.rounds()
    gbps, wrong = _time_links(ctx, rounds, size)
    # A link is blamed only if it is slow again, now without the sound hosts' traffic beside it.
    if suspects := verdict.slow_links(gbps):
        again, more = _time_links(ctx, [[bout for bout in bouts if suspects & set(bout)] for bouts in rounds], size)
        for link, rate in again.items():
            gbps[link], wrong[link] = max(gbps[link], rate), wrong[link] + more[link]
    backend = dist.get_backend()
    log = transport.read_log(os.environ) if backend == "nccl" else ""
    sent = from_all_ranks(ctx, transport.transports_from(ctx.rank, log))
    if ctx.rank:
        return
    transports = {(a, b): sent[a].get(b, set()) | sent[b].get(a, set()) for a, b in gbps}
    verdict.judge_bandwidth(gbps)
    verdict.judge_transport(transports, backend)
    if gbps:
        verdict.judge_values(wrong)
        _report_links(ctx, verdict.fleet, gbps, transports)


def _time_links(ctx: Context, rounds: list[list[Bout]], size: int) -> tuple[dict[Link, float], dict[Link, int]]:
    """Each link's rate in its slower direction, with both at work, and how many elements it got wrong."""
    device = ctx.device if can_send(ctx.device) else torch.device("cpu")
    operations, count = Operations(Patterns(ctx.world_size, device, torch.float32), ctx.rank), max(1, size // 4)
    own = {}
    for bouts in filter(None, rounds):
        link = next((link for bout in bouts for link in bout if ctx.rank in link), None)
        if link:
            trial = operations.swap(count, target=sum(link) - ctx.rank, source=sum(link) - ctx.rank)
            own[link] = 4 * count / time_us(ctx, trial.call, align=trial.call) / 1e3, trial.count_wrong()
        ctx.wait_for_all()
    ends = from_all_ranks(ctx, own)
    both = {link: (ends[link[0]][link], ends[link[1]][link]) for results in ends for link in results}
    return {link: min(a[0], b[0]) for link, (a, b) in both.items()}, {
        link: a[1] + b[1] for link, (a, b) in both.items()
    }


def _report_links(ctx: Context, fleet: Fleet, gbps: Mapping[Link, float], transports: Mapping[Link, set[str]]) -> None:
    usual, rows = fleet.usual(gbps), []
    for link, rate in gbps.items():
        row = {"host_a": fleet.host_of[link[0]], "rank_a": link[0], "host_b": fleet.host_of[link[1]], "rank_b": link[1]}
        row |= {"busbw_gbps": rate, "of_median": rate / usual[fleet.crosses(link)]}
        rows.append(row | ({"transport": " ".join(sorted(transports[link]))} if any(transports.values()) else {}))
        ctx.files.add_row("links", rows[-1])
    ctx.add_table("links", sorted(rows, key=lambda row: row["of_median"])[:_LINKS_SHOWN])  # type: ignore[arg-type, return-value]
    ctx.add_metrics(link_count=len(rows), link_busbw_gbps_min=min(gbps.values()))
    if len(rows) > _LINKS_SHOWN:
        ctx.add_note(f"The table has the {_LINKS_SHOWN} slowest links; links_rank0.csv has all {len(rows)}.")
