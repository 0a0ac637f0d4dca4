"""Give every operator a CUDA kernel, which checks devices, tells the timeline, and runs the CPU's kernel."""

from contextlib import nullcontext
from functools import partial

import torch

from tests.simulated_gpu import copies, cuda_only
from tests.simulated_gpu.cuda_module import device_random_state
from tests.simulated_gpu.memory import host_alias, map_nested, on_host, tensors_in
from tests.simulated_gpu.timeline import timeline

# The host needs a value from the device to return from these, or to size their results.
_SYNCING = {
    "_local_scalar_dense",
    "_unique",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
# These have one kernel for all devices, which then picks code that the CPU build lacks.
_PICKING_BY_DEVICE = ("_foreach_", "convolution", "native_layer_norm", "native_group_norm")
_SUFFICIENT = ("CUDA", "CompositeImplicitAutograd")
_METADATA_ONLY = {"set_", "resize_", "is_set_to"}
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library = torch.library.Library("aten", "IMPL")


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or any(has_kernel(qualified, key) for key in _SUFFICIENT):
            continue
        if name in cuda_only.KERNELS and not overload:
            continue
        if has_kernel(qualified, "CPU") or name.startswith(_PICKING_BY_DEVICE):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            is_metadata = op.is_view or name in _METADATA_ONLY
            _library.impl(op, partial(op.redispatch, _CPU) if is_metadata else Kernel(op), "CUDA")
    _library.impl("copy_", copies.copy_, "CUDA")
    for name, function in cuda_only.KERNELS.items():
        _library.impl(name, Kernel(getattr(torch.ops.aten, name).default, function), "CUDA")
    for name, function in cuda_only.DIFFERENTIABLE.items():
        _library.impl(name, function, "AutogradCUDA")
        _library.impl(name, function, "CUDA")


class Kernel:
    def __init__(self, op, on_cpu=None):
        arguments = op._schema.arguments
        self._op = op
        self._on_cpu = on_cpu or op
        self._name = op._schema.name.removeprefix("aten::")
        self._names = [argument.name for argument in arguments]
        self._written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        self._tensor_names = [argument.name for argument in arguments if str(argument.type) == "Tensor"]
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        self._random_state = device_random_state if is_random else nullcontext

    def __call__(self, *args, **kwargs):
        given = dict(zip(self._names, args, strict=False)) | kwargs
        writes = [t for name in self._written for t in tensors_in(given.get(name))]
        reads = [t for name, value in given.items() if name not in self._written for t in tensors_in(value)]
        devices = self._devices(reads, writes)
        if len(devices) > 1:
            if self._name.startswith("_foreach_") and self._name.endswith("_"):
                return self._one_tensor_at_a_time(*args, **kwargs)
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self._op} got {devices}")
        launch = timeline.launch(reads, writes)
        device = devices.pop() if devices else given["device"]
        result, made = self._compute(given, args, kwargs, device)
        timeline.use(launch, made, is_write=True)
        if self._name in _SYNCING or self._indexes_by_mask(given):
            timeline.wait_for_current_stream()
        return result

    def _devices(self, reads, writes):
        """CUDA's kernels accept scalars and indices on the CPU."""
        accepts_any = self._name.startswith(("index", "_index"))
        return {t.device for t in reads if t.is_cuda or (t.ndim and not accepts_any)} | {
            t.device for t in writes
        }

    def _indexes_by_mask(self, given):
        return self._name == "index" and any(t.dtype == torch.bool for t in tensors_in(given["indices"]))

    def _one_tensor_at_a_time(self, tensors, *args, **kwargs):
        method = self._name.removeprefix("_foreach_")
        for index, tensor in enumerate(tensors):
            getattr(tensor, method)(*(arg[index] if isinstance(arg, list) else arg for arg in args), **kwargs)

    def _compute(self, given, args, kwargs, device):
        """The result on `device`, and those of its tensors that have new memory."""
        # An alias cannot grow, so an empty `out=` is computed apart.
        outs = tensors_in([kwargs[name] for name in self._written & kwargs.keys()])
        unsized = [tensor for tensor in outs if not tensor.numel()]
        aliases = {id(t): torch.empty(0, dtype=t.dtype, device="cpu") for t in unsized}
        originals = {}

        def to_host(value):
            if not isinstance(value, torch.Tensor):
                return host_alias(value)
            if id(value) not in aliases:
                aliases[id(value)] = host_alias(value)
            originals[id(aliases[id(value)])] = value
            return aliases[id(value)]

        def to_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in originals:
                return originals[id(value)]
            made.append(torch.empty_like(value, device=device))
            on_host(made[-1]).copy_(value)
            return made[-1]

        made = list(unsized)
        with torch._C._AutoDispatchBelowADInplaceOrView(), self._random_state():
            result = self._overload_for(given)(
                *map_nested(to_host, args), **{k: map_nested(to_host, v) for k, v in kwargs.items()}
            )
            for tensor in unsized:
                on_host(tensor.resize_(aliases[id(tensor)].shape)).copy_(aliases[id(tensor)])
            return map_nested(to_device, result), made

    def _overload_for(self, given):
        """A number that C++ had wrapped in a tensor reaches Python as a number again."""
        has_number = any(isinstance(given.get(name), (int, float)) for name in self._tensor_names)
        accepts_number = self._name.rstrip("_") in ("add", "sub", "mul", "div")
        return self._op.overloadpacket if has_number and not accepts_number else self._on_cpu
