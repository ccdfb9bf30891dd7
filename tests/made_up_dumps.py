"""Flight-recorder dumps of a simulated NCCL job, whose hosts queue calls ahead of their GPUs."""

import json
import pickle
import random
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

START_NS = 1_700_000_000 * 10**9


class Op(NamedTuple):
    name: str
    group: str
    peer: int | None = None  # by its place in the group
    size: int = 8
    line: int = 10


@dataclass
class Job:
    groups: dict[str, list[int]]
    programs: list[list[Op | None]]  # None: the host waits for its GPU
    sleeps: dict[int, int] = field(default_factory=dict)  # rank: how far its host gets
    start_ns: int = START_NS
    is_lazy: bool = False  # a host stands in the first call of a group or a pair until all have come, unrecorded

    def run(self) -> tuple[list[list[Op]], list[int]]:
        """What each host has queued when nothing moves any more, and how many of those have completed."""
        world = range(len(self.programs))
        queues, done, at = [[] for _ in world], [0 for _ in world], [0 for _ in world]
        has_moved, arrived = True, defaultdict(set)
        while has_moved:
            has_moved = False
            for rank, program in enumerate(self.programs):
                while at[rank] < self.sleeps.get(rank, len(program)):
                    if (op := program[at[rank]]) is None and done[rank] < len(queues[rank]):
                        break
                    if self.is_lazy and op:
                        members = self.groups[op.group]
                        needed = frozenset(members if op.peer is None else (rank, members[op.peer]))
                        have_come = arrived[op.group, op.peer is None, needed]
                        has_moved |= rank not in have_come
                        have_come.add(rank)
                        if have_come != needed:
                            break
                    queues[rank] += [op] if op else []
                    at[rank], has_moved = at[rank] + 1, True
            for rank in world:
                heads = [queues[each][done[each]] if done[each] < len(queues[each]) else None for each in world]
                if heads[rank] and (members := self._partners(rank, heads)):
                    done, has_moved = [count + (each in members) for each, count in enumerate(done)], True
        return queues, done

    def _partners(self, rank: int, heads: list[Op | None]) -> list[int]:
        op = heads[rank]
        members = self.groups[op.group]
        if op.peer is None:
            return members if all(heads[each] and heads[each][:4] == op[:4] for each in members) else []
        answer = ("recv" if op.name == "send" else "send", op.group, members.index(rank))
        return [rank, members[op.peer]] if (heads[members[op.peer]] or ())[:3] == answer else []

    def dumps(self, ring: int = 2000, only_open: bool = False) -> list[dict]:
        result = []
        for rank, (queue, done) in enumerate(zip(*self.run(), strict=True)):
            own = {name: members for name, members in self.groups.items() if rank in members}
            counts, entries = {name: [0, 0] for name in own}, []
            for index, op in enumerate(queue):
                counts[op.group][op.peer is not None] += 1
                arrow = f" {own[op.group].index(rank)}{'->' if op.name == 'send' else '<-'}{op.peer}"
                entries.append(
                    {
                        "frames": [{"name": "main", "filename": "/job/train.py", "line": op.line}],
                        "record_id": index,
                        "pg_id": list(own).index(op.group),
                        "process_group": (op.group, "undefined"),
                        "collective_seq_id": counts[op.group][0],
                        "p2p_seq_id": counts[op.group][1],
                        "op_id": sum(counts[op.group]),
                        "profiling_name": f"nccl:{op.name}{'' if op.peer is None else arrow}",
                        "time_created_ns": self.start_ns + index * 10**6,
                        "input_sizes": [[op.size]],
                        "input_dtypes": ["Float"],
                        "output_sizes": [[op.size]],
                        "output_dtypes": ["Float"],
                        "state": "completed" if index < done else "scheduled",
                        "retired": index < done,
                        "timeout_ms": 600_000,
                        "is_p2p": op.peer is not None,
                    }
                )
            config = {name: {"name": name, "desc": "", "ranks": str(members)} for name, members in own.items()}
            result.append({"pg_config": config, "pg_status": {}, "entries": entries[done * only_open :][-ring:]})
        return result


def data_parallel(world_size: int = 4, steps: int = 5) -> Job:
    step = [Op("all_reduce", "0", size=1000, line=10), Op("all_reduce", "0", size=2, line=11), None]
    return Job({"0": list(range(world_size))}, [step * steps for _ in range(world_size)])


def random_job(rng: random.Random) -> Job:
    """A healthy one: all ranks take their parts of one global order, in overlapping groups and messages."""
    size = rng.randint(3, 8)
    groups = {"0": list(range(size))}
    groups |= {str(name): sorted(rng.sample(range(size), rng.randint(2, size))) for name in range(1, rng.randint(1, 5))}
    programs: list[list[Op | None]] = [[] for _ in range(size)]
    for _ in range(rng.randint(3, 6)):
        for _ in range(rng.randint(2, 12)):
            members = groups[group := rng.choice(list(groups))]
            op = Op(rng.choice(["all_reduce", "_all_gather_base", "send"]), group, size=rng.randint(1, 99))
            if op.name == "send":
                source, destination = rng.sample(range(len(members)), 2)
                programs[members[source]].append(op._replace(peer=destination))
                programs[members[destination]].append(op._replace(name="recv", peer=source))
            else:
                for member in members:
                    programs[member].append(op)
            programs[rng.randrange(size)].append(None)
        for program in programs:
            program += [Op("all_reduce", "0"), None]
    return Job(groups, programs)


def write(folder: Path, dumps: list[dict], *, without: tuple[int, ...] = (), as_json: bool = False) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = {rank: folder / f"trace_{rank}" for rank in range(len(dumps)) if rank not in without}
    for rank, path in paths.items():
        path.write_bytes(json.dumps(dumps[rank]).encode() if as_json else pickle.dumps(dumps[rank], 2))
    return list(paths.values())
