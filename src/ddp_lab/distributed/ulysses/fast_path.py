"""The fast path's life: unarmed, armed, or disabled for good, and always the same on every rank.

One rule keeps it so. What a rank finds out alone goes into a ballot or happens inside `Agreement.attempt`, and
every branch that leads to a collective depends on the ballots only.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ddp_lab.distributed.ulysses.agreement import Agreement, Vetoed, by_rank, describe, vote
from ddp_lab.distributed.ulysses.base_path import Direction
from ddp_lab.distributed.ulysses.mesh import Mesh
from ddp_lab.distributed.ulysses.window import MEMORIES, Window

_log = logging.getLogger(__name__)


class Stance(NamedTuple):
    """What one rank says about taking the fast path for one call."""

    cap_bytes: int
    capturing: bool = False
    problem: str | None = None  # with this call only
    damage: str | None = None  # to its state


class FastPath:
    def __init__(self, agreement: Agreement, wanted: bool) -> None:
        self._agreement = agreement
        self._window: Window | None = None
        self._signals: Mesh | None = None
        self.window_bytes = 0
        """The size that the group agreed on. Each rank's decision to regrow rests on it."""
        self.disabled = False
        self.fallback_reason: str | None = None

        def wish() -> bool:
            if wanted:
                self.check_capability()
            return wanted

        try:
            wishes = agreement.attempt("the capability check", wish)
        except Vetoed as veto:
            self._disable(str(veto))
            return
        if not all(wishes):
            self._disable(by_rank({rank: "switched off" for rank, wish in enumerate(wishes) if not wish}))
        elif agreement.why_not_local:
            self._disable(agreement.why_not_local)

    @property
    def armed(self) -> bool:
        return self._window is not None

    def stance(self, tensor: Tensor, cap_bytes: int, any_layout: bool) -> Stance:
        """Local, and allocates nothing. Casting it promises that the peers may now overwrite this window."""
        if self.disabled:
            return Stance(cap_bytes)
        try:
            if self.is_capturing(tensor.device):
                return Stance(cap_bytes, capturing=True)
            if self._window:
                self._window.settle()  # the last call's output may still be on its way out of the window
            return Stance(cap_bytes, problem=self._problem(tensor, cap_bytes, any_layout), damage=self._damage())
        except Exception as error:
            return Stance(cap_bytes, damage=describe(error))

    def exchange(self, tensor: Tensor, direction: Direction, stances: Sequence[Stance]) -> Tensor | None:
        """The output on every rank, or None on every rank: then the call is the base path's."""
        if self.disabled:
            return None
        caps, capturing, problems, damages = zip(*stances, strict=True)
        if any(capturing):  # first, since a rank that captures could not even tear down
            problems = tuple("a CUDA graph is being captured" if captures else None for captures in capturing)
        elif any(damages):
            self._disable(by_rank(dict(enumerate(damages))))
            return None
        if any(problems):
            self.fallback_reason = by_rank(dict(enumerate(problems)))
            return None
        if tensor.nbytes > self.window_bytes:
            try:
                # Powers of two, so that a growing sequence regrows it seldom.
                self._arm(min(1 << (tensor.nbytes - 1).bit_length(), *caps), tensor.device)
            except Vetoed as veto:
                self._disable(str(veto))
                return None
        return self._transfer(tensor, direction)

    def release(self) -> None:
        """Free whatever was taken, at whatever stage. Local, and never fails."""
        with suppress(Exception):  # what it leaves goes with the last reference
            self._tear_down()
        self._window, self._signals, self.window_bytes = None, None, 0

    def check_capability(self) -> None:
        """Raises where the kernel, or a sandbox, has no files without a name."""
        os.close(os.memfd_create("probe"))

    def is_capturing(self, device: torch.device) -> bool:
        if device.type != "cuda":
            return False
        with torch.cuda.device(device):
            return torch.cuda.is_current_stream_capturing()

    def _problem(self, tensor: Tensor, cap_bytes: int, any_layout: bool) -> str | None:
        if tensor.device.type not in MEMORIES or (self._window and self._window.device != tensor.device):
            return f"there is no window for {tensor.device}"
        if tensor.nbytes > cap_bytes:
            return f"{tensor.nbytes} bytes are over the cap of {cap_bytes}"
        return None if any_layout or tensor.is_contiguous() else "the input is not contiguous"

    def _damage(self) -> str | None:
        actual_bytes = self._window.nbytes if self._window else 0
        if actual_bytes != self.window_bytes:
            return f"a window of {actual_bytes} bytes is on record as {self.window_bytes}"
        return None

    def _arm(self, nbytes: int, device: torch.device) -> None:
        """No rank begins a stage until all have ended the one before. Raises Vetoed on all ranks or on none."""
        agreement = self._agreement
        if self.armed:
            agreement.attempt("disposing of the window", self._tear_down)
        agreement.attempt("allocating the window", lambda: self._allocate(nbytes, device))
        assert self._window
        window, descriptors = self._window, agreement.swap_files(self._window.descriptor)
        agreement.attempt("registering the window", lambda: window.register(descriptors))
        self._signals = agreement.new_mesh("creating the signalling")
        self.window_bytes = nbytes

    def _allocate(self, nbytes: int, device: torch.device) -> None:
        self._window = Window(self._agreement.rank, device)
        self._window.allocate(nbytes)

    def _tear_down(self) -> None:
        if self._signals:
            self._signals.close()
        if self._window:
            self._window.dispose()

    def _transfer(self, tensor: Tensor, direction: Direction) -> Tensor | None:
        assert self._window and self._signals
        window, outputs = self._window, []

        def write() -> None:
            outputs.append(tensor.new_empty(direction.output_shape(tensor, self._agreement.size)))
            window.write(tensor, outputs[0], direction)

        try:
            vote(self._signals, "writing the blocks", write)  # the signal that they have landed is a vote too
        except Vetoed as veto:
            self.fallback_reason = str(veto)
            return None
        window.read(outputs[0], direction)
        self.fallback_reason = None
        return outputs[0]

    def _disable(self, reason: str) -> None:
        self.release()
        self.disabled, self.fallback_reason = True, reason
        _log.info("The Ulysses fast path is disabled: %s.", reason)
