"""The sockets through which the control plane negotiates."""

import os
from datetime import timedelta

import pytest
import torch.distributed as dist

from lightning_dp.comm import sockets
from lightning_dp.comm.control import ControlPlane, Op
from lightning_dp.comm.errors import PeersLostError
from tests.support.ranks import run_ranks


def connected(host=sockets.LOOPBACK):
    control = ControlPlane(dist.group.WORLD)
    control.connect_directly(host)
    return control


def agree(control):
    details = [request.detail for request in control.negotiate(Op.BARRIER, detail=-control.rank)]
    return details, control.maximum([control.rank, control.rank == 0]), control.maximum([])


def test_every_plane_of_the_group_uses_them_for_messages_of_any_size():
    def negotiate():
        first, second = connected(), ControlPlane(dist.group.WORLD)
        control = second if first.rank else first
        control.group = None  # so that Gloo cannot be used
        result = *agree(control), set(control.maximum([control.rank] * 2**20))
        if control.rank == 0:
            control.patience = timedelta(milliseconds=1)
            with pytest.raises(PeersLostError, match="at 'barrier'"):
                control.negotiate(Op.BARRIER)
        dist.barrier()
        with pytest.raises(PeersLostError):
            control.negotiate(Op.BARRIER)
        return result

    assert run_ranks(3, negotiate) == [([0, -1, -2], [2, 1], [], {2})] * 3


@pytest.mark.parametrize("failing", ["listen_like_gloo", "dial", "accept"])
def test_all_ranks_stay_with_gloo_if_one_cannot_connect(failing):
    def refuse(*_):
        raise OSError("refused")

    def negotiate():
        if dist.get_rank() == 1:
            setattr(sockets, failing, refuse)
        control = connected()
        return control._shared.sockets, agree(control)

    assert run_ranks(3, negotiate) == [(None, ([0, -1, -2], [2, 1], []))] * 3


def test_they_listen_on_the_interface_that_gloo_is_told_to_use(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo,other")
    with sockets.listen_like_gloo(None) as listener:
        assert listener.getsockname()[0] == sockets.LOOPBACK
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing")
    with pytest.raises(OSError, match="No such device"):
        sockets.listen_like_gloo(None)


def test_a_message_that_an_interrupt_left_unread_does_not_pass_for_the_next():
    def interrupt():
        raise KeyboardInterrupt

    def negotiate():
        control = connected()
        if control.rank == 0:
            poll, sockets.select.poll = sockets.select.poll, interrupt
            with pytest.raises(KeyboardInterrupt):
                control.maximum([1])
            sockets.select.poll = poll
        dist.barrier()
        if control.rank == 1:
            assert control.maximum([2]) == [2]
        else:
            with pytest.raises(PeersLostError, match="interrupted"):
                control.maximum([3])

    run_ranks(2, negotiate)


def test_a_forked_process_does_not_hide_its_parents_death():
    def negotiate():
        control = connected()
        if control.rank == 1:
            if os.fork() == 0:
                dist.FileStore("released", 2).wait(["done"], timedelta(seconds=30))
            os._exit(0)
        control.patience = timedelta(seconds=20)
        with pytest.raises(PeersLostError, match=r"has gone|reset|Broken pipe"):
            control.maximum([0])
        dist.FileStore("released", 2).set("done", "")

    run_ranks(2, negotiate, lost=[1])
