from fractions import Fraction

import pytest
import torch
import torch.distributed as dist

from lightning_dp.comm import p2p, shared_memory
from lightning_dp.comm.bounds import OwnedBounds
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.errors import RanksDisagreeError
from lightning_dp.comm.groups import open_transport
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.comm.streams import WorkerThread
from lightning_dp.comm.transport import Traffic
from tests.support.ranks import run_ranks

CPU = torch.device("cpu")


def check_collectives(name, sharing=()):
    """The ranks in `sharing` use buffers that the transport has allocated."""
    shared_memory._PIECE_BYTES = shared_memory._OUTBOX_BYTES = 50_000
    p2p._PIECE_BYTES = 1  # the smallest pieces, so that a chunk takes several
    transport = open_transport(name, dist.group.WORLD, CPU, Traffic())
    rank, world = transport.rank, transport.world_size

    def placed(values):
        if rank not in sharing:
            return values.clone()
        return transport.allocate_transient(len(values) + 3, values.dtype)[3:].copy_(values)

    even = range(0, 90_000 * world + 1, 90_000)
    lopsided = [0, *[7] * (world - 1), 100_001]
    nearly_even = [0, *range(9_001, 9_000 * world + 2, 9_000)]
    lone = OwnedBounds.of({world - 1: 9_001}, world)
    for dtype in (torch.float32, torch.bfloat16, torch.complex64):
        for bounds in (even, lopsided, nearly_even, lone):
            inputs = [
                torch.randn(bounds[-1], generator=torch.manual_seed(r), dtype=dtype) for r in range(world)
            ]
            mean = torch.stack(inputs).mean(0)
            own = slice(bounds[rank], bounds[rank + 1])
            tolerance = {"rtol": 0.02, "atol": 0.03} if dtype == torch.bfloat16 else {}

            transport.all_reduce(buffer := placed(inputs[rank])).wait()
            torch.testing.assert_close(buffer, mean, **tolerance)
            transport.reduce_scatter(buffer := placed(inputs[rank]), bounds, buffer[own]).wait()
            torch.testing.assert_close(buffer[own], mean[own], **tolerance)
            transport.reduce_scatter(placed(inputs[rank]), bounds, out := mean[own].clone(), add=True).wait()
            torch.testing.assert_close(out, 2 * mean[own], **tolerance)
            transport.all_gather(buffer := placed(inputs[rank]), bounds).wait()
            assert torch.equal(
                buffer, torch.cat([inputs[r][bounds[r] : bounds[r + 1]] for r in range(world)])
            )
    assert transport.collect(torch.tensor(float(rank))).tolist() == list(range(world))


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("name", ["native", "p2p", "poison"])
def test_collectives(name, world_size):
    run_ranks(world_size, check_collectives, name)


@pytest.mark.parametrize(("world_size", "sharing"), [(1, [0]), (2, [0, 1]), (3, [0, 1, 2]), (3, [1])])
def test_collectives_in_shared_memory(world_size, sharing):
    run_ranks(world_size, check_collectives, "shared_memory", sharing)


@pytest.mark.parametrize("name", ["native", "p2p"])
def test_a_mean_of_large_fp16_values_does_not_overflow(name):
    def mean():
        transport = open_transport(name, dist.group.WORLD, CPU, Traffic())
        transport.all_reduce(buffer := torch.full((8,), 60_000, dtype=torch.float16)).wait()
        return buffer

    for world_size in (2, 3):
        assert run_ranks(world_size, mean)[0].tolist() == [60_000] * 8


@pytest.mark.quick
@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_control_plane(world_size):
    def check():
        control = ControlPlane(dist.group.WORLD)
        rank = control.rank
        control.notices = 1 << rank
        requests = control.negotiate(Op.BARRIER, detail=10 * rank)
        assert [(r.rank, r.detail) for r in requests] == [(r, 10 * r) for r in range(world_size)]
        assert control.agreed_notices == 2**world_size - 1
        assert control.maximum([rank, -rank]) == [world_size - 1, 0]
        message = {"a": [torch.ones(2, 3).t().bfloat16(), torch.tensor(rank), torch.ones(0)], 4: (None, 0.5)}
        received = control.share(message, world_size - 1)
        message["a"][1] = torch.tensor(world_size - 1)
        torch.testing.assert_close(received, message)

    run_ranks(world_size, check)


def test_a_waiting_rank_serves_the_others():
    def count_services():
        control, served = ControlPlane(dist.group.WORLD), []
        control.register(Op.READ_GRADIENTS, lambda requests: served.append(list(requests[0].ranks)))
        for _ in range(control.rank):
            control.negotiate(Op.READ_GRADIENTS)
        control.negotiate(Op.BARRIER)
        return served

    assert run_ranks(3, count_services) == [[[1, 2], [2]], [[2]], []]


def test_ranks_out_of_step_are_named():
    def diverge():
        control = ControlPlane(dist.group.WORLD)
        with pytest.raises(
            RanksDisagreeError, match=r"\[0, 2\] are at 'barrier'; ranks \[1\] are at 'reduce'"
        ):
            control.negotiate(Op.REDUCE if control.rank == 1 else Op.BARRIER)

    run_ranks(3, diverge)


def test_only_plain_data_is_sent():
    def send():
        with pytest.raises(TypeError, match="not Fraction"):
            ControlPlane(dist.group.WORLD).exchange({0: Fraction(1, 2)}, [])

    run_ranks(1, send)


def test_broadcast_takes_any_strides_and_dtype():
    def tensors(rank):
        values = torch.arange(6.0) + rank
        return [values.view(2, 3).t(), values.clone().expand(4, 6), values > 2, torch.tensor(rank)]

    def broadcast():
        broadcast_tensors(own := tensors(dist.get_rank()), dist.group.WORLD, CPU)
        return own

    torch.testing.assert_close(run_ranks(2, broadcast)[1], tensors(0))


def test_jobs_behind_a_failed_one_do_not_run_until_the_error_is_seen():
    lane, ran = WorkerThread(), []
    waits = [lane.submit(job) for job in (lambda: 1 / 0, lambda: ran.append("behind"))]
    for wait in waits:
        with pytest.raises(ZeroDivisionError):
            wait()
    lane.submit(lambda: ran.append("afterwards"))()
    assert ran == ["afterwards"]
