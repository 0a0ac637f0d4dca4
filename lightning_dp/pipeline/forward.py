"""One stage's run of the user's step.

Note [What a stage can know]

Weights of other stages are `AbsentTensor`s, and so is all that is computed from them, including the outputs
of skipped blocks. Only the arguments of the stage's first block get values, from the previous stage. If any
other absent tensor reaches one of the stage's blocks or the step's result, the model cannot be split there.

A block can also reach later code without returning anything: through an attribute, a list or a hook. So the
first time, and whenever hooks are watching, an earlier block is *traced*: it runs on absent tensors, and what
it leaves behind is absent too. After that it is skipped.

Code that needs no weights, such as that for masks and noise, runs on every stage and must agree. So every
stage starts a step from the same seed, and takes a seed of its own before its first block.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from lightning_dp._compat.patches import override_on
from lightning_dp.engine.interop.absent import AbsentTensor, CannotSplitError, first_absent, is_absent
from lightning_dp.pipeline.placement import Placement

_WAY_OUT = "Choose other `split_points`, or use `strategy='ldp_fsdp2'`."
_OWN_HOOKS = ("torch.distributed.", "lightning_dp.")


class Activations(NamedTuple):
    """What a stage passes on: some of the tensors among the arguments of the next stage's first block."""

    total: int
    """How many tensors those arguments hold."""
    tensors: dict[int, Tensor]
    """By their positions among them."""


class _LeaveStep(BaseException):
    """Ends a step at the next stage's first block. It is no `Exception`, which user code might catch."""

    def __init__(self, activations: Activations) -> None:
        self.activations = activations


class _OutputForm(NamedTuple):
    """A block's output, with each tensor as its dtype and either a shape or the argument that has it."""

    leaves: list[Any]
    structure: Any


class _TensorForm(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size | int


class StageRunner:
    """Runs steps as one of this rank's stages. See Note [What a stage can know]."""

    def __init__(self, model: nn.Module, placement: Placement, device: torch.device) -> None:
        self._placement, self._device = placement, device
        self._model = model
        self._blocks = [model.get_submodule(path) for path in placement.blocks]
        self._forms: dict[tuple[Any, ...], _OutputForm] = {}
        self._step: _Step | None = None
        self._is_watched: dict[int, bool] = {}
        self._has_frozen = False
        self._kept: set[tuple[int, str]] | None = None

    def trace_again(self) -> None:
        self._forms.clear()
        self._kept = None

    def refuse_new_attributes(self, rank: int) -> None:
        """After training steps, check that this rank's blocks keep nothing that the trace has not seen."""
        stages = self._placement.stages_of(rank)
        skipped_later = (
            p for s in stages if s < len(self._placement.starts) - 1 for p in self._placement.blocks_of(s)
        )
        kept = {
            (position, name)
            for position in skipped_later
            for module in self._blocks[position].modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value.requires_grad
        }
        if self._kept is None:
            self._kept = kept
        for position, name in kept - self._kept:
            raise CannotSplitError(
                f"'{self._placement.blocks[position]}' has started to keep `{name}`, which a later stage "
                "would miss if the loss reads it. Detach it if it is only for display, or use "
                "`strategy='ldp_fsdp2'`."
            )

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Take over the calls of the blocks. Backward must run inside too, since it may call them again."""
        self._is_watched.clear()
        self._has_frozen = not all(param.requires_grad for param in self._model.parameters())
        with ExitStack() as undo:
            for position, block in enumerate(self._blocks):
                override_on(block, "_call_impl", partial(self._call, position, block._call_impl), undo)
                if block._compiled_call_impl is not None:
                    compiled = partial(self._call, position, block._compiled_call_impl)
                    override_on(block, "_compiled_call_impl", compiled, undo)
            devices = [] if self._device.type in ("cpu", "meta") else [self._device]
            undo.enter_context(torch.random.fork_rng(devices))
            undo.callback(random.setstate, random.getstate())
            undo.callback(numpy.random.set_state, numpy.random.get_state())
            yield

    def run(self, stage: int, function: Callable[[], Any], received: Activations | None, seed: int) -> Any:
        """Return `Activations` for the next stage or, on the last, the result of `function`."""
        self._step = step = _Step(stage, self._placement.blocks_of(stage), received, seed)
        _seed(seed, self._device)
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        AbsentTensor.on_random = self._note_skipped_draw
        try:
            result = function()
        except _LeaveStep as leave:
            return leave.activations
        finally:
            self._step = AbsentTensor.on_random = None
        if step.next_block < len(self._blocks):
            if result is None and step.next_block == 0:
                return None
            raise self._out_of_order(step, "returned")
        return result

    @torch.compiler.disable(recursive=False)
    def _call(self, position: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (step := self._step) is None:  # Activation checkpointing computes a block again.
            args, kwargs = tree_map_only(AbsentTensor, self._received_for, (args, kwargs))
            return call(*args, **kwargs)
        if step.is_in_block:  # A compiled block's call leads to its plain one.
            return call(*args, **kwargs)
        if position != step.next_block:
            raise self._out_of_order(step, f"called '{self._placement.blocks[position]}'")
        if position == 0 and step.before_skipped_draw is not None:
            self._require_no_later_draw(step.before_skipped_draw)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if position == step.blocks.stop:
            raise _LeaveStep(self._outgoing(step, inputs))
        step.next_block += 1
        if position < step.blocks.start:
            output = self._skip(step, position, partial(call, *args, **kwargs), inputs)
            if step.next_block == step.blocks.start:
                _seed(hash((step.seed, step.stage)), self._device)
            return output
        if position == step.blocks.start and step.received is not None:
            self._fill(step, step.received, inputs)
        if any(map(is_absent, inputs)):
            args, kwargs = tree_map_only(AbsentTensor, self._received_for, (args, kwargs))
        step.last_inputs = inputs
        with step.in_block():
            output = call(*args, **kwargs)
        if (absent := first_absent(output)) is not None:
            raise self._crosses_stages(absent, f"'{self._placement.blocks[position]}'")
        if position < self._placement.starts[-self._placement.ranks]:  # A later stage of this rank skips it.
            self._remember_form(position, inputs, output)
        return output

    def _skip(self, step: "_Step", position: int, call: Callable[[], Any], inputs: list[Tensor]) -> Any:
        origin = f"the output of '{self._placement.blocks[position]}'"
        form = self._forms.get(self._key(position, inputs)) or self._forms.get(
            self._key(position, inputs, True)
        )
        if form is None or self._has_hooks(position):
            try:
                with step.in_block():
                    output = call()
            except Exception as error:
                raise CannotSplitError(
                    f"'{self._placement.blocks[position]}' cannot run without values, as on the meta device, "
                    "so a later pipeline stage cannot check that it needs nothing but the block's output. "
                    f"Use `strategy='ldp_fsdp2'`. The block raised: {error}"
                ) from error
            form = self._remember_form(position, inputs, output)

        def absent(leaf: Any) -> Any:
            if not isinstance(leaf, _TensorForm):
                return leaf
            shape = inputs[leaf.shape].shape if isinstance(leaf.shape, int) else leaf.shape
            return AbsentTensor(shape, leaf.dtype, self._device, origin)

        return tree_unflatten(map(absent, form.leaves), form.structure)

    def _remember_form(self, position: int, inputs: list[Tensor], output: Any) -> _OutputForm:
        """An output that is shaped like the arguments is taken to be so at any size. `_fill` checks that."""
        leaves, structure = tree_flatten(output)
        if strange := [leaf for leaf in leaves if not isinstance(leaf, Tensor | int | float | str | None)]:
            raise CannotSplitError(
                f"'{self._placement.blocks[position]}' returns a {type(strange[0]).__name__}. A pipeline "
                "needs blocks that return tensors, or tuples, lists and dicts of them."
            )
        shapes = [tensor.shape for tensor in inputs]
        forms = [
            _TensorForm(leaf.dtype, shapes.index(leaf.shape) if leaf.shape in shapes else leaf.shape)
            if isinstance(leaf, Tensor)
            else leaf
            for leaf in leaves
        ]
        needs_sizes = any(
            isinstance(f, _TensorForm) and not isinstance(f.shape, int) and f.shape for f in forms
        )
        if any(isinstance(leaf, int | float | str) for leaf in leaves):
            return _OutputForm(forms, structure)  # A number may differ in the next call.
        self._forms[self._key(position, inputs, needs_sizes)] = form = _OutputForm(forms, structure)
        return form

    def _key(self, position: int, inputs: list[Tensor], with_sizes: bool = False) -> tuple[Any, ...]:
        mode = (self._blocks[position].training, torch.is_autocast_enabled(self._autocast_device))
        return position, *mode, *((t.dtype, t.shape if with_sizes else t.ndim) for t in inputs)

    @property
    def _autocast_device(self) -> str:
        return "cpu" if self._device.type == "meta" else self._device.type

    def _has_hooks(self, position: int) -> bool:
        if position not in self._is_watched:
            tables = ((m._forward_hooks, m._forward_pre_hooks) for m in self._blocks[position].modules())
            hooks = (hook for pair in tables for table in pair for hook in table.values())
            origins = (getattr(hook, "__module__", None) or "" for hook in hooks)
            self._is_watched[position] = not all(origin.startswith(_OWN_HOOKS) for origin in origins)
        return self._is_watched[position]

    def _outgoing(self, step: "_Step", inputs: list[Tensor]) -> Activations:
        """Leave out what cannot depend on weights, such as a mask that the previous block got too."""
        gradients_tell = torch.is_grad_enabled() and not self._has_frozen
        received = () if step.received is None else step.received.tensors
        tensors = {}
        for position, tensor in enumerate(map(self._received_for, inputs)):
            is_constant = any(inputs[position] is earlier for earlier in step.last_inputs)
            is_computed = tensor.requires_grad or (tensor.is_floating_point() and not gradients_tell)
            if not is_constant or is_computed or position in received:
                tensors[position] = tensor if type(tensor) is Tensor else tensor.clone()
                if type(tensors[position]) is not Tensor or tensor.layout != torch.strided:
                    raise CannotSplitError(
                        f"'{self._placement.blocks[step.blocks.stop]}' is called with a "
                        f"{type(tensor).__name__}, and only ordinary tensors can pass between stages."
                    )
        return Activations(len(inputs), tensors)

    def _fill(self, step: "_Step", received: Activations, inputs: list[Tensor]) -> None:
        name = self._placement.blocks[step.blocks.start]
        sent = [(inputs[at], values) for at, values in received.tensors.items() if at < len(inputs)]
        if len(inputs) != received.total or any(mine.shape != theirs.shape for mine, theirs in sent):
            raise CannotSplitError(
                f"The arguments of '{name}' differ between stages {step.stage - 1} and {step.stage}. Their "
                f"number or their shapes depend on the values in earlier blocks. {_WAY_OUT}"
            )
        for absent, values in sent:
            if isinstance(absent, AbsentTensor):
                if values.requires_grad and not torch.is_grad_enabled():
                    raise CannotSplitError(
                        f"'{name}' is called without gradients, as by reentrant activation checkpointing. "
                        "Pass `use_reentrant=False`, or use `activation_checkpointing_policy`."
                    )
                absent.received = values = step.copies[id(values)]
                with suppress(RuntimeError):  # Autograd holds it, and so only the block gets the values.
                    torch.utils.swap_tensors(absent, values)

    def _received_for(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, AbsentTensor):
            return tensor
        if tensor.received is None:
            position = len(self._blocks) if self._step is None else self._step.next_block - 1
            user = (
                "a block" if self._step is None else f"'{self._placement.blocks[position]}' or the next block"
            )
            raise self._crosses_stages(tensor, user)
        return tensor.received

    def require_present(self, results: Any, what: str) -> None:
        if (absent := first_absent(results)) is not None:
            raise self._crosses_stages(absent, what)

    def _note_skipped_draw(self) -> None:
        if self._step is not None and self._step.next_block == 0 and self._step.before_skipped_draw is None:
            self._step.before_skipped_draw = _random_state(self._device)

    def _require_no_later_draw(self, before: Sequence[Tensor]) -> None:
        if not all(map(torch.equal, before, _random_state(self._device))):
            raise CannotSplitError(
                "Before the first block, the step draws random numbers after a dropout that only the first "
                "stage computes, so the stages would get different ones. Draw them earlier in the step."
            )

    def _crosses_stages(self, absent: AbsentTensor, user: str) -> CannotSplitError:
        return CannotSplitError(
            f"The model cannot be split into these pipeline stages: {user} needs {absent.origin}, which "
            "another stage has. Only the arguments of a stage's first block pass between stages, so a skip "
            "connection must not cross stages, and the loss must not read earlier blocks or their weights. A "
            "layer belongs to the first stage if the model defines it before the blocks, and to the last if "
            f"after. {_WAY_OUT}"
        )

    def _out_of_order(self, step: "_Step", did: str) -> CannotSplitError:
        blocks = self._placement.blocks
        due = (
            f"'{blocks[step.next_block]}' was due" if step.next_block < len(blocks) else "all blocks had run"
        )
        return CannotSplitError(
            f"The step {did} when {due}. A pipeline needs each block to be called once in a step, in the "
            "order of definition. Name the blocks' class in `auto_wrap_policy`, or use "
            "`strategy='ldp_fsdp2'`."
        )


class _Step:
    """How far one run of a step has come."""

    def __init__(self, stage: int, blocks: range, received: Activations | None, seed: int) -> None:
        self.stage, self.blocks, self.received, self.seed = stage, blocks, received, seed
        # A block may write to its argument, which autograd forbids for a leaf.
        self.copies = {id(t): t.clone() for t in (received.tensors.values() if received else ())}
        self.next_block = 0
        self.is_in_block = False
        self.last_inputs: list[Tensor] = []
        self.before_skipped_draw: list[Tensor] | None = None

    @contextmanager
    def in_block(self) -> Iterator[None]:
        self.is_in_block = True
        try:
            yield
        finally:
            self.is_in_block = False


def _seed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed % 2**63)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed % 2**63)


def _random_state(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
