"""Intercept the use of a parameter whose values are sharded, or are still being gathered.

A guard swaps the parameter's class for one that intercepts torch functions. Each function runs in a context
of the parameter's `ValueProvider`, which fetches the values and lifts the guard. Without the guard nothing is
intercepted, so forward pays nothing. `classify` serves the other tensor subclasses that intercept functions.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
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

# These functions do not need a tensor's values.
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
_PROVIDER = "_lightning_dp_provider"
_hidden_providers: dict[int, "ValueProvider"] = {}
"""The providers of the parameters that are inside `as_plain_parameter`, by the parameter's id."""
_DATA: Any = Tensor.data
set_data: Callable[[Tensor, Tensor], None] = _DATA.__set__
in_transform = torch._C._are_functorch_transforms_active


class Kind(Enum):
    """What a torch function needs from its operands."""

    METADATA = auto()
    ALIAS = auto()
    TEMPLATE = auto()  # It makes a new tensor with the operand's shape, dtype and device.
    CONVERT = auto()  # It returns the operand itself if no conversion is needed.
    NORM = auto()
    DIFFERENTIATE = auto()
    OTHER = auto()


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


class ValueProvider:
    """Supplies the values of guarded parameters: a ZeRO-3 block, or an all-gather in flight."""

    def provide(self, read_only: bool = False) -> AbstractContextManager[object]:
        """Return a context in which the parameters have their values and no guard."""
        raise NotImplementedError

    def note_alias(self) -> None:
        """Record that a forward has taken a parameter's `.data`, through which it may write unnoticed."""

    def as_alias(self, tensor: Tensor) -> Tensor:
        """Return the tensor that user code gets for a parameter's `.data` or `detach()`."""
        return tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # A parameter may be pickled during its own forward.

    def overwrite(self, param: Tensor, values: Tensor) -> bool:
        """Replace all of a parameter's values without unsharding it. Return False if that is impossible."""
        return False


def _direct(name: str) -> Any:
    """Return a property that reaches a tensor attribute without the slow `__torch_function__`."""
    attribute = getattr(Tensor, name)

    def without_subclass(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return method(*args)

        return call

    get, set_, delete = map(without_subclass, (attribute.__get__, attribute.__set__, attribute.__delete__))
    return property(get, set_, delete)


class GuardedParameter(nn.Parameter):
    """The class of a parameter while its values are absent. Any function that needs them fetches them."""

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
            with torch._C.DisableTorchFunctionSubclass():  # Backward may change the layout, so hold no unit.
                edges = tree_map_only(GuardedParameter, get_gradient_edge, kwargs["inputs"])
            return func(*args, **{**kwargs, "inputs": edges})
        if func is Tensor.copy_ and _is_overwrite(*args) and vars(args[0])[_PROVIDER].overwrite(*args[:2]):
            return args[0]
        if is_collective(func):  # It may finish later, so it gets views, which prevent resharding.
            return call_collective(func, *tree_map_only(GuardedParameter, Tensor.detach, (args, kwargs)))
        if func in _ALIASING:
            provider = vars(args[0])[_PROVIDER]
            with provider.provide():
                return provider.as_alias(func(*args))
        is_recorded = func in _TRANSPOSING and torch.is_grad_enabled() and args[0].requires_grad
        with _unsharded(args, kwargs, read_only=is_recorded or (func in _READING and "out" not in kwargs)):
            return func(*args, **kwargs)

    # Without these three, copies and printouts would have our class.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _unsharded(self, read_only=True), as_plain_parameter(self):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _unsharded(self, read_only=True), as_plain_parameter(self):
            copy = nn.Parameter(self.detach().clone(), self.requires_grad)
            vars(copy).update(vars(self))
            return copy.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        with _unsharded(self, read_only=True), as_plain_parameter(self):
            return repr(self)


class UnshardedParameter(nn.Parameter):
    """The class of a ZeRO-3 parameter in its forward. It reports `.data`, whose writes bump no version."""

    @property
    def data(self) -> Tensor:
        _note_alias(self)
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        _note_alias(self)
        _DATA.__set__(self, values)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with as_plain_parameter(self):
            return self.__deepcopy__(memo)


def guard(param: Tensor, provider: ValueProvider) -> None:
    patch_guard_bypasses()
    vars(param)[_PROVIDER] = provider
    param.__class__ = GuardedParameter


def set_classes(params: Iterable[Tensor], param_class: type) -> None:
    """Lift the parameters' guards, or put them back. The parameters keep their providers."""
    for param in [p for p in params if id(p) not in _hidden_providers] if _hidden_providers else params:
        param.__class__ = param_class


def unguard(param: Tensor) -> None:
    if _hidden_providers.pop(id(param), None) is not None or vars(param).pop(_PROVIDER, None) is not None:
        param.__class__ = nn.Parameter


def can_guard(param: Tensor) -> bool:
    return type(param) in (nn.Parameter, GuardedParameter, UnshardedParameter)


def is_guarded(param: Tensor) -> bool:
    return type(param) is GuardedParameter


def provider_of(param: Tensor) -> ValueProvider | None:
    return vars(param).get(_PROVIDER) or _hidden_providers.get(id(param))


@contextmanager
def as_plain_parameter(param: Tensor) -> Iterator[None]:
    """Hide our class and attribute of an unsharded parameter from copies and exporters."""
    param_class, provider = type(param), vars(param).pop(_PROVIDER, None)
    if provider is None:
        yield
        return
    param.__class__, _hidden_providers[id(param)] = nn.Parameter, provider
    try:
        yield
    finally:
        if _hidden_providers.pop(id(param), None) is not None and _PROVIDER not in vars(param):
            param.__class__, vars(param)[_PROVIDER] = param_class, provider


@torch.compiler.disable
def _note_alias(param: Tensor) -> None:
    if (provider := provider_of(param)) is not None:
        provider.note_alias()


def _is_overwrite(target: Tensor, source: object = None, *_: object) -> bool:
    plain = isinstance(source, Tensor) and not is_guarded(source) and source.shape == target.shape
    return plain and not torch.is_grad_enabled()


def _unsharded(*arguments: Any, read_only: bool = False) -> ExitStack:
    with ExitStack() as stack:
        for param in list(_guarded_in(arguments)):
            if is_guarded(param):  # An earlier parameter's provider may have lifted this guard too.
                stack.enter_context(vars(param)[_PROVIDER].provide(read_only))
        return stack.pop_all()


def _guarded_in(value: Any) -> Iterator[Tensor]:
    if type(value) is GuardedParameter:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _guarded_in(item)
    elif isinstance(value, slice):
        yield from _guarded_in((value.start, value.stop, value.step))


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
def patch_guard_bypasses() -> None:
    """Patch the places where torch reads past a guard. They stay patched, since guards outlive a run."""
    # `nn.Parameter(weight)`, as in `weight_norm`, refuses a subclass that detaches to a plain tensor.
    original = vars(nn.Parameter)["__new__"]

    def new(cls: type, data: Tensor | None = None, requires_grad: bool = True) -> Tensor:
        if data is not None and (is_guarded(data) or type(data) is UnshardedParameter):
            data = data.detach()
        return original(cls, data, requires_grad)

    patch(nn.Parameter, "__new__", staticmethod(new), undo=None)
    # A `torch.func` transform wraps its inputs in C++, where no guard sees it.
    for module, name in ((eager_transforms, "_wrap_for_grad"), (vmap, "_add_batch_dim")):
        patch(module, name, _unsharding_input(getattr(module, name)), undo=None)


def _unsharding_input(wrap: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(wrap)
    def unshard_and_wrap(tensor: Tensor, *args: Any) -> Tensor:
        if is_guarded(tensor) and (provider := provider_of(tensor)) is not None:
            with provider.provide():
                return wrap(tensor, *args)
        return wrap(tensor, *args)

    return unshard_and_wrap


class Operation(NamedTuple):
    """What `classify` can tell about a torch function from its name."""

    name: str  # For an attribute, reading is "data" and assigning is "data=".
    kind: Kind
    in_place: bool
    elementwise: bool
    on_lists: bool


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
    """Return the order of a norm over all elements, or else None. `args` are those after the tensor."""
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    if len(args) > 1 or set(options) - {"p", "ord"}:
        return None
    order = next(iter([*args, *options.values()]), 2)
    return 2 if order in ("fro", None) else order


def _is_elementwise(name: str) -> bool:
    if name in _UNTAGGED_ELEMENTWISE:
        return True
    if name.startswith("_") or name in ("equal", "frexp"):
        return False
    packet = getattr(torch.ops.aten, name, None)
    overloads = [o for o in ("default", "Tensor") if o in packet.overloads()] if callable(packet) else []
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
