"""A tensor's values as they lie spread over the ranks, and the services that read them whole."""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_dp.checkpoint.reading import StoredTensor, read_box
from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.control import Intent, Request
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.transport import Transport
from lightning_dp.strategies.fsdp2 import float8
from lightning_dp.strategies.fsdp2.agreement import Agreement, Job
from lightning_dp.strategies.fsdp2.settings import Settings

READINGS = (None, 1, 2, math.inf)
"""What can be asked of a spread tensor: all of it, or its norm of one of these orders."""

_alive: WeakValueDictionary[int, "Spread"] = WeakValueDictionary()


class Team:
    """The ranks that hold one model, and what that model is doing."""

    agreement: Agreement
    within_replica: Transport
    everyone: Transport

    def __init__(self, mesh: DeviceMesh, settings: Settings) -> None:
        self.mesh = mesh
        self.settings = settings
        self.changes = 0
        """Grows whenever values may have changed, which makes gathered copies stale."""
        self.has_new_writes = False
        """Whether user code has written a shard since the streams that gather last waited for it."""
        self.is_computing = False
        self.is_stepping = False
        """In an optimizer's step, all ranks run the same code and need not check that they do."""
        self.is_saving = self.is_loading = self.is_fitting = self.is_held_whole = False
        self.holds_back_gradients = False
        """Set while a backward that has raised is wound up, which must not communicate."""
        self.wholes: dict[Spread, Tensor] | None = None
        """Set in an unsharded step, where whole copies stand in for every shard that it touches."""

    def connect(self, agreement: Agreement, within_replica: Transport, everyone: Transport) -> None:
        self.agreement, self.within_replica, self.everyone = agreement, within_replica, everyone
        agreement.servers[Job.READ_WEIGHT] = agreement.servers[Job.READ_GRADIENT] = _serve_read
        agreement.servers[Job.OVERWRITE] = lambda serial, requests: _spread_for(serial, requests).take(
            None, requests
        )

    def average(self, own: Tensor) -> Tensor:
        """The mean over all ranks. Call it only after a meeting."""
        mean = own.detach().to(self.settings.device, copy=True, memory_format=torch.contiguous_format)
        self.everyone.all_reduce((torch.view_as_real(mean) if mean.is_complex() else mean).view(-1)).wait()
        return mean


class Spread:
    made = 0
    """All ranks make them in the same order, so a serial number means the same on each. Steps check it."""

    def __init__(self, team: Team, local: Tensor, spec: Any, is_gradient: bool = False) -> None:
        """`spec` is that of a DTensor which `fully_shard` has made."""
        self.team = team
        self.local = float8.plain(local).detach()
        self.spec = spec
        self.is_gradient = is_gradient
        self.owner: Any = None
        """The `Weight`, if these are the values of one."""
        self.serial, Spread.made = Spread.made, Spread.made + 1
        _alive[self.serial] = self

    def read(self, order: float | None = None) -> Tensor:
        """A copy of the whole tensor, or its norm. Other ranks help as soon as they come to a meeting."""
        team, mesh = self.team, self.team.settings.mesh
        with torch._C._DisableFuncTorch():
            if self.is_gradient or mesh.shard * mesh.tensor > 1:
                if team.is_saving:
                    raise RuntimeError(
                        "The checkpoint holds an object that refers to sharded weights, which rank 0 cannot "
                        "read while it writes. Save tensors or a `copy.deepcopy` of it, or use "
                        "`strategy='ldp_zero2'`."
                    )
                job = Job.READ_GRADIENT if self.is_gradient else Job.READ_WEIGHT
                team.agreement.ask(job, self.serial * len(READINGS) + READINGS.index(order))
            return self.collect(order)

    def collect(self, order: float | None = None) -> Tensor:
        """`read`, for all ranks to call after a meeting."""
        with torch.inference_mode(False), torch.no_grad():
            if order is None:
                return self._gather()
            if self._split is not None:
                return torch.linalg.vector_norm(self._gather(), order)
            wide = torch.promote_types(self.local.dtype, torch.float32)
            own = self.local if self.local.numel() else self.local.new_zeros(1)
            norms = self.team.within_replica.collect(torch.linalg.vector_norm(own, order, dtype=wide))
            return torch.linalg.vector_norm(norms, order).to(self.local.dtype)

    def before_write(self, operation: str, *operands: Any) -> None:
        """No rank writes its part until all will, or the values would be those of no rank's code.

        `operation` and `operands` are what the new values depend on, and must be the same on all ranks.
        """
        if not self.team.is_stepping:
            if self.owner is not None:
                self.owner.release()
            subject = abs(hash((self.serial, crc32(operation.encode()))))  # hash(str) differs by process
            try:
                self.team.agreement.control.meet(Intent.WRITE_WEIGHTS, subject)
            except RanksDisagreeError as error:
                raise self.changed_on_some_ranks() from error
            self.team.has_new_writes = True
            self._expect_equal(() if self.team.is_loading else operands)
        self.team.changes += 1

    def changed_on_some_ranks(self) -> RanksDisagreeError:
        return RanksDisagreeError(
            f"Only some ranks are changing {self}, which all of them hold together. Make the same changes on "
            "all ranks, in the same order and after equally many backwards. Or make them on one inside "
            "`with trainer.strategy.full_parameters():`, entered on all, or use `strategy='ldp_ddp'`."
        )

    def overwrite(self, values: Tensor) -> None:
        """During a fit one rank may replace all of a weight for everyone, as when it loads weights."""
        self.owner.release()
        self.take(values, self.team.agreement.ask(Job.OVERWRITE, self.serial))

    @torch.no_grad()
    def take(self, values: Tensor | None, requests: list[Request]) -> None:
        team, control = self.team, self.team.agreement.control
        if not control.is_from_all(requests):
            progress = [control.milestones, ~control.milestones]
            if team.settings.mesh.shard == 1 and control.maximum(progress) != progress:
                # With nothing to gather, the others have run their next forward without a meeting.
                raise self.changed_on_some_ranks()
            whole = torch.empty(self.spec.shape, dtype=self.local.dtype, device=team.settings.device)
            if values is not None:
                whole.copy_(values)
            broadcast_tensors([whole], control.device_group, whole.device, requests[0].rank)
            if values is None:
                self.owner.release()
                values = whole
        assert values is not None
        self._expect_equal([values.to(self.local.dtype)])
        self.local.copy_(self.part_of(values))
        team.changes += 1
        team.has_new_writes = True

    def _expect_equal(self, operands: Sequence[Any]) -> None:
        control = self.team.agreement.control
        numbers = [complex(item) for item in operands if isinstance(item, int | float | complex)]
        tensors = [item for item in operands if type(item) in (Tensor, nn.Parameter)]
        complaint = (
            f"The ranks wrote different values to {self}, of which each keeps a part. Write it alike on all."
        )
        for values in (*tensors, *torch.tensor(numbers, dtype=torch.complex128, device="cpu")):
            control.consistency.expect_equal(values, complaint)
        if (tensors or numbers) and not self.team.is_fitting:
            control.consistency.check(control)

    @torch.no_grad()
    def store(self, whole: Tensor) -> None:
        if whole.shape != self.spec.shape:
            raise RuntimeError(f"{self} is sharded, and cannot change its shape. Use `strategy='ldp_ddp'`.")
        part = self.part_of(whole).to(self.local.device)
        if part.dtype != self.local.dtype:  # a rounded copy: what it left alone keeps its precision
            part = torch.where(part == self.local.to(part.dtype), self.local, part)
        self.local.copy_(part)

    def part_of(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor of the same shape, which may still be on disk."""
        if not self.local.numel():
            return whole.new_empty(self.local.shape) if type(whole) is Tensor else self.local
        offsets, sizes, mesh = [0] * whole.ndim, list(whole.shape), self.spec.mesh
        for axis in reversed(range(mesh.ndim)):  # `fully_shard` cuts what tensor parallelism has cut
            if (dim := getattr(self.spec.placements[axis], "dim", None)) is not None:
                sizes[dim] = -(-sizes[dim] // mesh.size(axis))
                offsets[dim] += mesh.get_local_rank(axis) * sizes[dim]
        if isinstance(whole, StoredTensor):
            return read_box(whole, offsets, self.local.shape).to(self.local.device)
        return whole[tuple(slice(a, a + n) for a, n in zip(offsets, self.local.shape, strict=True))]

    def tensor_parallel_part(self, whole: Tensor) -> Tensor:
        """What this rank holds of `whole` while its unit is gathered."""
        if self._split is None:
            return whole
        mesh = self.team.mesh["tensor"]
        return whole.chunk(mesh.size(), self._split.dim)[mesh.get_local_rank()]

    @property
    def _split(self) -> Any:
        """How tensor parallelism has cut it, if it has."""
        last = self.spec.placements[-1]
        return last if self.spec.mesh.mesh_dim_names[-1] == "tensor" and last.is_shard() else None

    def _gather(self) -> Tensor:
        transport = self.team.within_replica
        shape = self.tensor_parallel_part(torch.empty(self.spec.shape, device="meta")).shape
        rows = -(-shape[0] // transport.world_size)
        padded = self.local.new_empty((transport.world_size * rows, *shape[1:]), device=transport.device)
        padded[transport.rank * rows :][: len(self.local)] = self.local
        if transport.world_size > 1:
            raw = padded.view(-1).view(torch.uint8)
            transport.all_gather(raw, range(0, len(raw) + 1, len(raw) // transport.world_size)).wait()
        whole = padded[: shape[0]]
        if self._split is not None:
            layout = {"shape": self.spec.shape, "stride": self.spec.stride}
            whole = DTensor.from_local(whole, self.team.mesh["tensor"], [self._split], **layout).full_tensor()
            whole = whole.clone()
        return whole.data  # not a view, to autograd

    def __str__(self) -> str:
        if self.owner is not None:
            return f"'{self.owner.name}'"
        return f"a {'gradient' if self.is_gradient else 'tensor'} of shape {list(self.spec.shape)}"


def _serve_read(number: int, requests: list[Request]) -> None:
    serial, reading = divmod(number, len(READINGS))
    _spread_for(serial, requests).collect(READINGS[reading])


def _spread_for(serial: int, requests: list[Request]) -> Spread:
    if (spread := _alive.get(serial)) is None:
        raise RanksDisagreeError(
            f"Rank {requests[0].rank} is reading a sharded gradient or weight of which this rank has already "
            "dropped its part. Read it on all ranks, keep a `.clone()` of it, or use `strategy='ldp_ddp'`."
        )
    return spread
