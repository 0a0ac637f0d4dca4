"""NCCL's rules for tensors, streams and order, with Gloo underneath to move the data.

A launch blocks the host until all ranks have made it. Real NCCL may do the same, as when it first connects
two ranks, so a program must not rely on more.
"""

import itertools
import threading
import warnings
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.simulated_gpu.launch_order import open_launch_order
from tests.simulated_gpu.memory import host_alias, map_nested, tensors_in
from tests.simulated_gpu.timeline import timeline

collectives = Counter()
"""By the group's description and the operator, with its reduction if it has one."""

_communicators = {}
_generations = itertools.count()
_batch = threading.local()
_library = torch.library.Library("c10d", "IMPL")
_original_new_group = c10d._new_process_group_helper
_original_batch = dist.batch_isend_irecv
_original_backend_name = dist.ProcessGroup._get_backend_name
_original_abort = dist.ProcessGroup.abort
_original_sequence_number = dist.ProcessGroup._get_sequence_number_for_group
_POINT_TO_POINT = ("send", "recv_")
_SIZED_BY_RANK = ("alltoall_", "alltoall_base_", "gather_", "scatter_")
_order = None


class Communicator:
    def __init__(self, group, store, device):
        self.device = device
        self.stream = None
        self.launched = 0
        self.is_aborted = False
        self.on_host = dist.ProcessGroup(store, group.rank(), group.size())
        gloo = group._get_backend(torch.device("cuda"))
        self.on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)

    def admit(self, name, tensors):
        if self.is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted.")
        for tensor in tensors:
            if not tensor.is_cuda:
                raise RuntimeError("No backend type associated with device type cpu")
            self.device = self.device or tensor.device
            if tensor.device != self.device:
                raise RuntimeError(f"Tensor found on {tensor.device}, but the backend is on {self.device}")
            if name != "allgather_" and not torch.ops.aten.is_non_overlapping_and_dense(tensor):
                raise ValueError("Tensors must be CUDA, non-overlapping and dense")
            if tensor.dtype == torch.int16 or tensor.is_complex():
                raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")

    def stream_for(self, is_async):
        """An asynchronous call runs on the communicator's stream, after the current stream's work."""
        if not is_async:
            return torch.cuda.current_stream()
        self.stream = self.stream or torch.cuda.Stream(self.device)
        self.stream.wait_stream(torch.cuda.current_stream())
        return self.stream

    def abort(self):
        self.is_aborted = True
        for peer in set(range(self.on_host.size())) - {self.on_host.rank()}:
            with suppress(RuntimeError):  # a wait that times out closes Gloo's connections
                self.on_host.recv([torch.empty(1)], peer, 2**20).wait(timedelta(milliseconds=1))


class Collective:
    """The CUDA kernel of one of c10d's operators. Calls from C++ reach it too."""

    def __init__(self, op):
        self._op = op
        self._name = op._schema.name.removeprefix("c10d::")
        self._names = [argument.name for argument in op._schema.arguments]

    def __call__(self, *args):
        given = dict(zip(self._names, args, strict=False))
        group = dist.ProcessGroup.unbox(given["process_group"])
        tensors = tensors_in(args)
        outputs = [] if self._name == "send" else tensors_in(args[0])
        communicator = _communicators.get(group)
        if communicator is None:
            if self._name in _POINT_TO_POINT:
                raise RuntimeError("Gloo cannot send or receive device memory.")
            stream = torch.cuda.current_stream()
        else:
            communicator.admit(self._name, tensors)
            self._announce(group, communicator, given, tensors)
            given["process_group"] = communicator.on_host.boxed()
            stream = communicator.stream_for(given.get("async_op", True))
        with torch.cuda.stream(stream):
            if self._name != "barrier":
                timeline.launch(tensors, outputs)
            result = self._op(*map_nested(self._for_gloo, tuple(given.values())))
            transfer = result[-1] if isinstance(result, tuple) else result
            if self._name not in _POINT_TO_POINT:
                dist.Work.unbox(transfer).wait()
                transfer = None
            if communicator is None or self._name == "barrier":
                timeline.wait_for_current_stream()
            work = torch.ops.simulated_gpu.stream_work(transfer, tensors, len(outputs))
        return (args[0], work) if isinstance(result, tuple) else work

    def _for_gloo(self, value):
        """NCCL looks only at the sizes of whole buffers, where Gloo checks their shapes."""
        value = host_alias(value)
        return value.view(-1) if self._name.endswith("r_base_") and isinstance(value, torch.Tensor) else value

    def _announce(self, group, communicator, given, tensors):
        name = self._name.strip("_")
        if "reduce_op" in given:
            number = torch.ops.simulated_gpu.reduction_number(given["reduce_op"])
            name += f" {dist.ReduceOp.RedOpType(number).name}"
        collectives[group.group_desc, name] += 1
        ranks = dist.get_process_group_ranks(group)
        where = f"on group {group.group_name} ({group.group_desc})"
        if self._name in _POINT_TO_POINT:
            own, peer = dist.get_rank(), ranks[given.get("dst", given.get("src"))]
            route = (own, peer) if self._name == "send" else (peer, own)
            message = (route, f"a send of {tensors[0].nbytes} bytes along {route} {where}", peer)
            if getattr(_batch, "messages", None) is None:
                _order.launch(message[1], [peer])
            else:
                _batch.messages.append(message)
        else:
            communicator.launched += 1
            if self._name not in (*_SIZED_BY_RANK, "barrier"):
                name += f" of {tensors[0].numel()} {tensors[0].dtype}"
            _order.launch(f"{name} {where}", ranks)


def _batch_isend_irecv(operations):
    """A batch is one launch, so the order inside it matters only among messages with the same route."""
    _batch.messages = []
    try:
        works = _original_batch(operations)
        for _, description, peer in sorted(_batch.messages, key=lambda message: message[0]):
            _order.launch(description, [peer])
        return works
    finally:
        _batch.messages = None


def _new_group(size, rank, ranks, backend, store, *args, device_id=None, **kwargs):
    global _order
    if not ranks:
        _order = open_launch_order(store, rank, next(_generations))
    if str(backend) not in ("nccl", "cuda:nccl"):
        return _original_new_group(size, rank, ranks, backend, store, *args, **kwargs)
    group, store = _original_new_group(size, rank, ranks, "cuda:gloo", store, *args, **kwargs)
    if isinstance(group, dist.ProcessGroup):
        _communicators[group] = Communicator(group, store, device_id)
        c10d._world.pg_map[group] = (dist.Backend("nccl"), store)
        c10d._world.pg_backend_config[group] = "cuda:nccl"
    return group, store


def _abort(group):
    if group in _communicators:
        _communicators[group].abort()
    else:
        _original_abort(group)


def _backend_name(group):
    return "nccl" if group in _communicators else _original_backend_name(group)


def _sequence_number(group):
    """NCCL's leaves out sends and receives, which Gloo's counts."""
    return _communicators[group].launched if group in _communicators else _original_sequence_number(group)


def install():
    c10d._new_process_group_helper = _new_group
    dist.is_nccl_available = c10d.is_nccl_available = lambda: True
    torch.cuda.nccl.version = lambda: (2, 29, 7)
    dist.batch_isend_irecv = c10d.batch_isend_irecv = _batch_isend_irecv
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # stock DDP's, which needs CUDA's own timer
    dist.ProcessGroup.abort = _abort
    dist.ProcessGroup._get_backend_name = _backend_name
    dist.ProcessGroup._get_sequence_number_for_group = _sequence_number
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing kernels
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            if namespace == "c10d" and name != "check_for_nan":
                op = getattr(torch.ops.c10d, name).default
                _library.impl(op, Collective(op), "CUDA")
