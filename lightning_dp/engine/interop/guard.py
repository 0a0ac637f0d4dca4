"""Catch the use of a parameter whose values are not there.

A guarded parameter's class is swapped for one that intercepts torch functions. Each runs inside a
context of the parameter's keeper, which makes the values right and lifts the guard. While the guard
is off the parameter intercepts no function, so forward pays nothing.

The places where torch would read a parameter past its guard: `torch.func` and `nn.Parameter(weight)`.

What a torch function needs of its operands, told from its name.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum, auto
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._functorch import eager_transforms, vmap
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_map_only

from lightning_dp._compat.patches import patch
from lightning_dp.comm.user_collectives import call_collective, is_collective

_READABLE = (
    *("shape", "dtype", "device", "ndim", "layout", "nbytes", "itemsize"),
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "grad_fn", "is_leaf", "retains_grad", "_version"),
)
_WRITABLE = ("grad", "grad_dtype", "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")

# What can be done with a tensor without its values.
METADATA_FUNCTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in (*_READABLE, *_WRITABLE)]
    + [getattr(Tensor, name).__set__ for name in _WRITABLE]
    + [Tensor.grad.__delete__]  # type: ignore[union-attr]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.element_size, Tensor.__len__]
    + [Tensor.is_floating_point, Tensor.is_complex, Tensor.is_inference, torch.numel]
    + [Tensor.requires_grad_, Tensor.register_hook, Tensor.register_post_accumulate_grad_hook]
)

# These neither change their arguments nor return views of them, unless they are given `out=`.
_COMPUTING = ("matmul", "mm", "bmm", "addmm", "add", "sub", "mul", "div", "pow", "sum", "mean", "norm")
_READING = frozenset(
    [getattr(owner, name) for owner in (torch, Tensor) for name in _COMPUTING]
    + [getattr(Tensor, f"__{side}{name}__") for side in ("", "r") for name in ("add", "sub", "mul", "matmul")]
    + [getattr(nn.functional, name) for name in ("linear", "conv1d", "conv2d", "layer_norm", "rms_norm")]
    + [torch.cat, torch.stack]
)
# Autograd forbids writes to these views of a weight that it is recording.
_TRANSPOSING = frozenset(
    [Tensor.t, Tensor.transpose, *(getattr(Tensor, name).__get__ for name in ("T", "mT"))]
)

_ALIASING = frozenset([Tensor.detach, Tensor.data.__get__])  # type: ignore[attr-defined]
_KEEPER = "_lightning_dp_keeper"
_hidden_keepers: dict[int, "ValueProvider"] = {}
"""By the ids of the parameters that look ordinary for a while."""


class ValueProvider:
    def lend(self, to_read: bool = False) -> AbstractContextManager[object]:
        """A context in which the parameters have their values and no guard. `to_read` rules out writes."""
        raise NotImplementedError

    def note_alias(self) -> None:
        """A forward has taken a parameter's `.data`, through which it may write unseen."""

    def as_alias(self, tensor: Tensor) -> Tensor:
        """What user code gets for a parameter's `.data` or `detach()`."""
        return tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # if a parameter is pickled in its own forward

    def overwrite(self, param: Tensor, values: Tensor) -> bool:
        """Replace all of a parameter's values without lending it, if that is possible."""
        return False


def _direct(name: str) -> Any:
    """A tensor's attribute without the slow detour through `__torch_function__`."""
    attribute = getattr(Tensor, name)

    def without_subclass(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return method(*args)

        return call

    get, set_, delete = map(without_subclass, (attribute.__get__, attribute.__set__, attribute.__delete__))
    return property(get, set_, delete)


class GuardedParameter(nn.Parameter):
    # A step reads these a dozen times for each parameter.
    grad, requires_grad, _version = map(_direct, ("grad", "requires_grad", "_version"))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA_FUNCTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is torch.autograd.backward and list(_guarded_in(kwargs.get("inputs"))):
            with torch._C.DisableTorchFunctionSubclass():  # a loan would outlast a change of layout
                edges = tree_map_only(GuardedParameter, get_gradient_edge, kwargs["inputs"])
            return func(*args, **{**kwargs, "inputs": edges})
        if func is Tensor.copy_ and _is_overwrite(*args) and vars(args[0])[_KEEPER].overwrite(*args[:2]):
            return args[0]
        if is_collective(func):  # it may outlast a loan, so it gets views, which hold back a release
            return call_collective(func, *tree_map_only(GuardedParameter, Tensor.detach, (args, kwargs)))
        if func in _ALIASING:
            provider = vars(args[0])[_KEEPER]
            with provider.lend():
                return provider.as_alias(func(*args))
        is_recorded = func in _TRANSPOSING and torch.is_grad_enabled() and args[0].requires_grad
        with _lent(args, kwargs, to_read=is_recorded or (func in _READING and "out" not in kwargs)):
            return func(*args, **kwargs)

    # These three would otherwise copy or show the class.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _lent(self, to_read=True), looking_ordinary(self):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _lent(self, to_read=True), looking_ordinary(self):
            copy = nn.Parameter(self.detach().clone(), self.requires_grad)
            vars(copy).update(vars(self))
            return copy.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        with _lent(self, to_read=True), looking_ordinary(self):
            return repr(self)


class UnshardedParameter(nn.Parameter):
    """The class of a paged parameter while it is in use. Only writes through `.data` raise no version."""

    @property
    def data(self) -> Tensor:
        _note_alias(self)
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        _note_alias(self)
        _DATA.__set__(self, values)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with looking_ordinary(self):
            return self.__deepcopy__(memo)


_DATA: Any = Tensor.data
set_data: Callable[[Tensor, Tensor], None] = _DATA.__set__


@torch.compiler.disable
def _note_alias(param: Tensor) -> None:
    if (provider := provider_of(param)) is not None:
        provider.note_alias()


@contextmanager
def looking_ordinary(param: Tensor) -> Iterator[None]:
    """A parameter that is lent then has no class or attribute of ours, for copies and exporters."""
    kind, provider = type(param), vars(param).pop(_KEEPER, None)
    if provider is None:
        yield
        return
    param.__class__, _hidden_keepers[id(param)] = nn.Parameter, provider
    try:
        yield
    finally:
        if _hidden_keepers.pop(id(param), None) is not None and _KEEPER not in vars(param):
            param.__class__, vars(param)[_KEEPER] = kind, provider


def can_guard(param: Tensor) -> bool:
    return type(param) in (nn.Parameter, GuardedParameter, UnshardedParameter)


def is_guarded(param: Tensor) -> bool:
    return type(param) is GuardedParameter


def provider_of(param: Tensor) -> ValueProvider | None:
    return vars(param).get(_KEEPER) or _hidden_keepers.get(id(param))


def guard(param: Tensor, provider: ValueProvider) -> None:
    close_bypasses()
    vars(param)[_KEEPER] = provider
    param.__class__ = GuardedParameter


def lift_guard(param: Tensor, kind: type = nn.Parameter) -> None:
    """For a while: the parameter still has its keeper."""
    if id(param) not in _hidden_keepers:
        param.__class__ = kind


def unguard(param: Tensor) -> None:
    if _hidden_keepers.pop(id(param), None) is not None or vars(param).pop(_KEEPER, None) is not None:
        param.__class__ = nn.Parameter


def _is_overwrite(target: Tensor, source: object = None, *_: object) -> bool:
    plain = isinstance(source, Tensor) and not is_guarded(source) and source.shape == target.shape
    return plain and not torch.is_grad_enabled()


def _lent(*arguments: Any, to_read: bool = False) -> ExitStack:
    with ExitStack() as loans:
        for param in list(_guarded_in(arguments)):
            if is_guarded(param):  # an earlier loan may have covered it
                loans.enter_context(vars(param)[_KEEPER].lend(to_read))
        return loans.pop_all()


def _guarded_in(value: Any) -> Iterator[Tensor]:
    if type(value) is GuardedParameter:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _guarded_in(item)
    elif isinstance(value, slice):
        yield from _guarded_in((value.start, value.stop, value.step))


in_transform = torch._C._are_functorch_transforms_active


@contextmanager
def outside_transforms(context: AbstractContextManager[object]) -> Iterator[None]:
    """Enter and leave `context` unseen by the active transforms, which would wrap its tensors."""
    stack = ExitStack()
    with temporarily_clear_interpreter_stack():
        stack.enter_context(context)
    try:
        yield
    finally:
        with temporarily_clear_interpreter_stack():
            stack.close()


@cache
def close_bypasses() -> None:
    """For good, since guards outlive a run. Nothing changes for other tensors."""
    # `nn.Parameter(weight)`, as in `weight_norm`, refuses a subclass that detaches to a plain tensor.
    original = vars(nn.Parameter)["__new__"]

    def new(cls: type, data: Tensor | None = None, requires_grad: bool = True) -> Tensor:
        if data is not None and (is_guarded(data) or type(data) is UnshardedParameter):
            data = data.detach()
        return original(cls, data, requires_grad)

    patch(nn.Parameter, "__new__", staticmethod(new), undo=None)
    # A transform wraps its inputs in C++.
    for module, name in ((eager_transforms, "_wrap_for_grad"), (vmap, "_add_batch_dim")):
        patch(module, name, _fetching(getattr(module, name)), undo=None)


def _fetching(wrap: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(wrap)
    def fetch_and_wrap(tensor: Tensor, *args: Any) -> Tensor:
        if is_guarded(tensor) and (provider := provider_of(tensor)) is not None:
            with provider.lend():
                return wrap(tensor, *args)
        return wrap(tensor, *args)

    return fetch_and_wrap


class Kind(Enum):
    METADATA = auto()
    ALIAS = auto()
    TEMPLATE = auto()
    """It makes a new tensor after its operand's shape, dtype and device."""
    CONVERT = auto()
    """It returns its operand, if that is as wanted already."""
    NORM = auto()
    DIFFERENTIATE = auto()
    OTHER = auto()


class Operation(NamedTuple):
    name: str
    """An attribute's name for reading it, and with "=" for assigning it."""
    kind: Kind
    in_place: bool
    elementwise: bool
    on_lists: bool


_NAMES = {
    Kind.METADATA: """
        size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point
        is_complex is_signed is_conj is_neg is_inference is_pinned is_shared is_same_size get_device has_names
        data_ptr untyped_storage _typed_storage result_type _is_view requires_grad_ detach_ retain_grad
        register_hook register_post_accumulate_grad_hook __len__ __dir__ __hash__
    """,
    Kind.ALIAS: "data detach",
    Kind.TEMPLATE: """
        empty_like zeros_like ones_like full_like rand_like randn_like randint_like
        new new_empty new_zeros new_ones new_full new_tensor
    """,
    Kind.CONVERT: "to cpu cuda type type_as float double half bfloat16 contiguous",
    Kind.NORM: "norm linalg_vector_norm",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_ATTRIBUTES_WITH_VALUES = ("data", "data=", "grad=", "T", "mT", "H", "mH", "real", "imag")
_UNTAGGED_ELEMENTWISE = (
    *("copy", "zero", "fill", "masked_fill", "float", "double", "half", "bfloat16"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"),
)


@cache
def classify(func: Any) -> Operation:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "__cuda_array_interface__")
        name = attribute + ("" if name == "__get__" else "=")
        kind = _KINDS.get(name, Kind.OTHER) if name in _ATTRIBUTES_WITH_VALUES else Kind.METADATA
        return Operation(name, kind, in_place=False, elementwise=False, on_lists=False)
    if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
        return Operation(name, Kind.DIFFERENTIATE, in_place=False, elementwise=False, on_lists=False)
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    elementwise = _is_elementwise(name.removeprefix("_foreach_").removesuffix("_"))
    on_lists = name.startswith(("_foreach_", "_fused_"))
    return Operation(name, _KINDS.get(name, Kind.OTHER), in_place, elementwise, on_lists)


def norm_order(args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The order of a norm over all elements, given the arguments after the tensor. None for other norms."""
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    if len(args) > 1 or set(options) - {"p", "ord"}:
        return None
    order = next(iter([*args, *options.values()]), 2)
    return 2 if order in ("fro", None) else order


def _is_elementwise(name: str) -> bool:
    if name in _UNTAGGED_ELEMENTWISE:
        return True
    packet = (
        None if name.startswith("_") or name in ("equal", "frexp") else getattr(torch.ops.aten, name, None)
    )
    overloads = [o for o in ("default", "Tensor") if o in packet.overloads()] if callable(packet) else []
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
