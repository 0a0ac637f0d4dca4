"""Micro-batches through all stages, in the order of one of torch's schedules.

torch's `PipelineStage` fixes the shapes of activations once. `Stage` takes its place, and sends each
micro-batch's shapes ahead on the CPU, so that sequences may have any length.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._functorch import config as functorch_config

from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.transport import Traffic
from lightning_dp.engine.interop.absent import CannotSplitError
from lightning_dp.pipeline.forward import Activations
from lightning_dp.pipeline.groups import run_transfers

_HEADER_LENGTH = 256
_FIRST_TAG = 100
_NO_ACTIVATIONS = -1
_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


class StageWork(Protocol):
    """What the stages compute."""

    digests: Sequence[int]
    """A digest of each micro-batch, which must be the same on all stages."""

    def forward(self, stage: int, index: int, received: Activations | None) -> Activations | Tensor | None:
        """The last stage returns what to differentiate. None means that the micro-batch adds nothing."""

    def weights(self) -> list[Tensor]: ...


@dataclass
class Links:
    """A rank's connections to the neighbouring stages."""

    control: ControlPlane
    device: torch.device
    traffic: Traffic

    def transfer(self, operation: Callable[..., Any], tensor: Tensor, stage: int) -> dist.P2POp:
        group = self.control.device_group
        if operation is dist.isend:
            self.traffic.bytes_sent += tensor.nbytes
        return dist.P2POp(operation, tensor, dist.get_global_rank(group, stage % group.size()), group)


class Stage:
    """One stage, with the attributes and methods that torch's schedules use."""

    submod = None

    def __init__(self, index: int, count: int, links: Links) -> None:
        self.stage_index, self.num_stages = index, count
        self.group_rank, self.group_size = links.control.rank, links.control.world_size
        self.is_first, self.is_last = index == 0, index == count - 1
        self._links = links
        self._inputs: dict[int, Activations | None] = {}
        self._outputs: dict[int, Activations | Tensor | None] = {}
        self._output_gradients: dict[int, list[Tensor]] = {}
        self._input_gradients: dict[int, list[Tensor]] = {}
        self._deferred: dict[int, Callable[[], object]] = {}
        self._headers_sent: list[dist.Work] = []

    def begin(self, work: StageWork) -> None:
        self._work = work

    def finish(self) -> None:
        del self._work
        while self._headers_sent:
            self._headers_sent.pop().wait()
        self._inputs.clear()
        self._outputs.clear()

    def get_fwd_recv_ops(self, index: int) -> list[dist.P2POp]:
        if self.is_first:
            return []
        header, source = torch.empty(_HEADER_LENGTH, dtype=torch.int64, device="cpu"), self.stage_index - 1
        self._links.control.group.recv([header], source % self.group_size, _FIRST_TAG + source).wait()
        fields = iter(header.tolist())
        digest, count, sent = next(fields), next(fields), next(fields)
        if digest != self._work.digests[index]:
            raise CannotSplitError(
                f"Pipeline stages {source} and {self.stage_index} have read different batches. A loader must "
                "divide its data by `strategy.data_parallel_rank`, not by the global rank, and its random "
                "numbers must not depend on the global rank either."
            )
        tensors = {}
        for _ in range(sent):
            position, dtype, requires_grad, ndim = (next(fields) for _ in range(4))
            shape = [next(fields) for _ in range(ndim)]
            tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=self._links.device)
            tensors[position] = tensor.requires_grad_(bool(requires_grad))
        self._inputs[index] = None if count == _NO_ACTIVATIONS else Activations(count, tensors)
        return self._transfers(dist.irecv, list(tensors.values()), source)

    def forward_one_chunk(self, index: int, *_: Any, **__: Any) -> None:
        self._outputs[index] = self._work.forward(self.stage_index, index, self._inputs.get(index))

    def get_fwd_send_ops(self, index: int) -> list[dist.P2POp]:
        if self.is_last:
            return []
        output, target = self._outputs[index], self.stage_index + 1
        count, tensors = output if isinstance(output, Activations) else (_NO_ACTIVATIONS, {})
        fields = [self._work.digests[index], count, len(tensors)]
        for position, tensor in tensors.items():
            fields += [
                position,
                _DTYPES.index(tensor.dtype),
                tensor.requires_grad,
                tensor.ndim,
                *tensor.shape,
            ]
        if len(fields) > _HEADER_LENGTH:
            raise CannotSplitError(f"{len(tensors)} tensors are too many to pass between two stages.")
        header = torch.tensor(fields + [0] * (_HEADER_LENGTH - len(fields)), device="cpu")
        tag = _FIRST_TAG + self.stage_index
        self._headers_sent.append(self._links.control.group.send([header], target % self.group_size, tag))
        return self._transfers(dist.isend, list(tensors.values()), target)

    def get_bwd_recv_ops(self, index: int) -> list[dist.P2POp]:
        if self.is_last:
            return []
        outputs = _differentiable(self._outputs[index])
        gradients = [torch.empty_like(each, memory_format=torch.contiguous_format) for each in outputs]
        self._output_gradients[index] = gradients
        return self._transfers(dist.irecv, gradients, self.stage_index + 1)

    def backward_one_chunk(self, index: int, full_backward: bool = True, **_: Any) -> None:
        outputs, inputs = (
            _differentiable(self._outputs.pop(index)),
            _differentiable(self._inputs.pop(index, None)),
        )
        gradients = self._output_gradients.pop(index, None)
        if outputs and full_backward:
            torch.autograd.backward(outputs, gradients)
        elif outputs and not inputs:
            self._deferred[index] = lambda: torch.autograd.backward(outputs, gradients)
        elif outputs:
            from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

            weights: Any = self._work.weights()
            ends = [_AfterInput.apply(output, inputs[0]) for output in outputs]
            groups = stage_backward_input(ends, gradients, inputs, iter(weights))[1]
            groups = [group for group in groups if group.get("grads") is not None]
            if all(len(group["intermediates"]) == 1 for group in groups):
                self._deferred[index] = lambda: stage_backward_weight(iter(weights), groups)
            else:  # torch's second half can fail on a weight that is used twice, so go through all again.
                self._deferred[index] = lambda: torch.autograd.backward(outputs, gradients, inputs=weights)
        self._input_gradients[index] = [torch.zeros_like(t) if t.grad is None else t.grad for t in inputs]

    def backward_weight_one_chunk(self, index: int, **_: Any) -> None:
        if index in self._deferred:
            self._deferred.pop(index)()

    def get_bwd_send_ops(self, index: int) -> list[dist.P2POp]:
        return self._transfers(dist.isend, self._input_gradients.pop(index), self.stage_index - 1)

    def perform_reduce_grad(self, *_: Any) -> None:
        """The model reduces its gradients after the schedule, once for all of this rank's stages."""

    scale_grads = perform_reduce_grad

    def _transfers(
        self, operation: Callable[..., Any], tensors: list[Tensor], stage: int
    ) -> list[dist.P2POp]:
        return [self._links.transfer(operation, t.detach().contiguous(), stage) for t in tensors if t.numel()]


class _AfterInput(torch.autograd.Function):
    """Copies an output, as if from an input. torch's split backward drops an output that depends on none."""

    @staticmethod
    def forward(_: Any, output: Tensor, __: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _differentiable(value: Activations | Tensor | None) -> list[Tensor]:
    tensors = value.tensors.values() if isinstance(value, Activations) else () if value is None else [value]
    return [tensor for tensor in tensors if tensor.requires_grad]


class Scheduler:
    """Runs micro-batches through this rank's stages. All ranks of a pipeline must run the same number."""

    def __init__(self, name: str, stages: list[Stage]) -> None:
        self._name, self._stages = name, stages
        self._schedules: dict[int, Any] = {}

    def train(self, work: StageWork) -> None:
        count = len(work.digests)
        if count not in self._schedules:
            schedule = self._schedules[count] = self._schedule_for(count)
            schedule._initialize_stage = schedule._initialize_stages = lambda *_, **__: None
        for stage in self._stages:
            stage.begin(work)
        with ExitStack() as undo:
            if (
                self._name == "zero_bubble"
            ):  # A compiled block's backward runs twice, and must keep its inputs.
                undo.enter_context(functorch_config.patch(donated_buffer=False))
            self._schedules[count]._step_microbatches(target_mbs=[None] * count, return_outputs=False)
        for stage in self._stages:
            stage.finish()

    def evaluate(self, work: StageWork) -> None:
        """Pass one batch forward."""
        for stage in self._stages:
            stage.begin(work)
            run_transfers(stage.get_fwd_recv_ops(0))
            stage.forward_one_chunk(0)
            run_transfers(stage.get_fwd_send_ops(0))
            stage.finish()

    def _schedule_for(self, count: int) -> Any:
        """A count that the chosen schedule cannot take, as at an epoch's end, runs all forwards first."""
        from torch.distributed import pipelining  # not earlier, since it imports private parts of FSDP2

        settings: Any = {"n_microbatches": count, "loss_fn": lambda *_: None, "scale_grads": False}
        stages: Any = self._stages
        if len(stages) == 1:
            is_1f1b = self._name == "1f1b" and count >= stages[0].num_stages
            return (pipelining.Schedule1F1B if is_1f1b else pipelining.ScheduleGPipe)(stages[0], **settings)
        is_split = self._name == "zero_bubble"
        chosen = pipelining.ScheduleInterleavedZeroBubble if is_split else pipelining.ScheduleInterleaved1F1B
        if count >= stages[0].group_size:
            with suppress(ValueError):
                return chosen(stages, **settings)
        return pipelining.ScheduleLoopedBFS(stages, **settings)
