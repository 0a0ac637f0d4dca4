"""A rank reads the stack of its training thread while that thread runs on."""

import gc
import itertools
import threading
import time

import pytest

from lightning_dp.comm.root_cause import report_thread
from tests.support.ranks import run_ranks


def descend(depth):
    return detour(depth - 1) if depth > 0 else time.sleep(0.0001)


def detour(depth, first=(), second=(), third=()):  # a frame of another size, to overwrite those that ended
    return descend(depth)


def keep_calling():
    for count in itertools.count():
        (descend, detour)[count % 2](count % 17)


def read_amid_collections():
    reader, thread = threading.get_ident(), threading.Thread(target=keep_calling, daemon=True)
    thread.start()
    time.sleep(0.05)
    # Like a finalizer that closes a file, it lets the other thread run.
    gc.callbacks.append(lambda *_: threading.get_ident() == reader and time.sleep(0.0002))
    gc.freeze()
    stacks = []
    for threshold in list(range(1, 20)) * 10:  # so that a collection falls on each allocation of the walk
        gc.collect(0)
        gc.set_threshold(threshold)
        stacks.append(report_thread(thread.ident, ()).stack)
    return stacks


def test_garbage_collection_does_not_crash_the_reading_of_a_running_thread():
    (stacks,) = run_ranks(None, read_amid_collections)
    assert all(stack.index("in _bootstrap") < stack.index("in keep_calling") for stack in stacks)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_the_user_set_it(is_enabled):
    def read():
        (gc.enable if is_enabled else gc.disable)()
        report_thread(threading.get_ident(), ())
        return gc.isenabled()

    assert run_ranks(None, read) == [is_enabled]
