"""launcher=torchrun: the real torchrun, on this host or on each of several."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job
from ddp_lab.core.network import is_this_host
from ddp_lab.core.schema import setting
from ddp_lab.launch.launchers.base import (
    Launch,
    Launcher,
    Ranks,
    boot_arguments,
    interpreter,
    remote_interpreter,
    require_program,
)
from ddp_lab.launch.launchers.connected import ConnectedRanks, Starter, carried, open_server
from ddp_lab.launch.launchers.program import ProgramRanks


@dataclass(frozen=True)
class Torchrun(Launcher):
    spans_hosts = True

    args: list[str] = setting([], "More arguments for torchrun, after those in torchrun.args.")

    def check(self, job: Job) -> None:
        super().check(job)
        if max(1, len(job.torchrun.hosts)) < job.nodes:
            raise InvalidInput(
                f"nodes={job.nodes}, but torchrun.hosts names {len(job.torchrun.hosts)}. "
                "Give a host for each node, as in 'torchrun.hosts=[a,b]'."
            )
        if bad := [host for host in job.torchrun.hosts if not host or host.startswith("-")]:
            raise InvalidInput(f"torchrun.hosts holds {bad[0]!r}, which is no host's name.")
        if not job.torchrun.remote_shell:
            raise InvalidInput("torchrun.remote_shell is empty. Give a command such as [ssh].")

    def start(self, launch: Launch) -> Ranks:
        job = launch.job
        if job.torchrun.hosts:
            return self._start_nodes(launch, job.torchrun.hosts[: job.nodes])
        # Port 0 takes a free one. The address spares a look-up of this host's name.
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [
            interpreter(job),
            *self._arguments(job),
            *meeting,
            *elastic("ddp_lab.launch.rank", launch.folder.path),
        ]
        return ProgramRanks("torchrun", command, launch.environment(), launch)

    def _arguments(self, job: Job) -> list[str]:
        return [
            *("-m", "torch.distributed.run"),
            *(f"--nnodes={job.nodes}", f"--nproc-per-node={job.world_size // job.nodes}", "--max-restarts=0"),
            "--monitor-interval=0.5",  # lets the other ranks leave their evidence before torchrun ends them
            *job.torchrun.args,
            *self.args,
        ]

    def _start_nodes(self, launch: Launch, hosts: Sequence[str]) -> Ranks:
        job, share = launch.job, launch.job.world_size // launch.job.nodes
        is_local = all(map(is_this_host, hosts))
        if not is_local:
            require_program(job.torchrun.remote_shell[0], "Install openssh-client, or set torchrun.remote_shell.")
        server, variables = open_server(job.world_size, loopback=is_local)
        environment, starters = launch.inherited() | variables, []
        for node, host in enumerate(hosts):
            command = [
                remote_interpreter(job),
                *boot_arguments("ddp_lab.launch.launchers.torchrun_node", node, share, *self._arguments(job)),
            ]
            # The shell reads its script from its input, where no other user sees the key and the secrets.
            exports = [f"export {name}={shlex.quote(value)}" for name, value in carried(environment).items()]
            script = "\n".join([*exports, f"exec {shlex.join(command)}\n"])
            shell = ["sh"] if is_this_host(host) else [*job.torchrun.remote_shell, host, "sh"]
            program = ProgramRanks(
                f"{shell[0]} for {host}", shell, environment, launch, launch.folder.node_log(node), script
            )
            starters.append(Starter(program, range(node * share, (node + 1) * share), host))
        return ConnectedRanks(launch, server, starters)


def elastic(module: str, *arguments: object) -> list[str]:
    """boot_arguments for torchrun, which fills in the $NAMEs in a script's arguments."""
    script, *rest = boot_arguments(module, *arguments)
    return [script, *(text.replace("$", "$$") for text in rest)]
