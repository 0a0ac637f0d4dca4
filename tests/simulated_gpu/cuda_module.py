"""The functions and classes of `torch.cuda`, and the methods of tensors that need a CUDA build."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch._dynamo  # it lists the original functions of torch.cuda when it is imported

from tests.simulated_gpu import library
from tests.simulated_gpu.timeline import timeline

_library = library.load()
_generator = torch.Generator()
_MEMORY_BYTES = 80 * 2**30


def _index(device=None):
    if not isinstance(device, int) and device is not None:
        device = torch.device(device).index
    return _library.current_device() if device is None else device


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def is_capturing(self):
        return False


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def elapsed_time(self, end):  # torch 2.11's takes no subclass
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1.0


def _stream_numbered(number, device):
    kind = torch._C._autograd.DeviceType.CUDA.value
    return Stream(stream_id=number, device_index=_index(device), device_type=kind)


@contextmanager
def _on_stream(stream):
    before = _library.current_stream()
    _library.set_stream(before if stream is None else stream.stream_id)
    try:
        yield
    finally:
        _library.set_stream(before)


class _OnDevice:
    def __init__(self, device):
        self._index = _index(device)

    def __enter__(self):
        self._before = _exchange_device(self._index)

    def __exit__(self, *_):
        _exchange_device(self._before)


def _exchange_device(index):
    before = _library.current_device()
    if index >= 0:
        _library.set_device(index)
    return before


@contextmanager
def device_random_state():
    """Have the CPU's kernels draw from the device's generator."""
    with timeline.lock:
        of_host = torch.get_rng_state()
        torch.set_rng_state(_generator.get_state())
        try:
            yield
        finally:
            _generator.set_state(torch.get_rng_state())
            torch.set_rng_state(of_host)


def _device_count():
    return int(os.environ.get("SIMULATED_GPUS", "4"))


def _always(value):
    return lambda *_, **__: value


def _initialising(value):
    return lambda *_, **__: timeline.initialise() or value


_PROPERTIES = SimpleNamespace(
    name="Simulated GPU",
    major=9,
    minor=0,
    total_memory=_MEMORY_BYTES,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    clock_rate=1_980_000,
)
_REPLACEMENTS = {
    "Event": Event,
    "Stream": Stream,
    "_exchange_device": _exchange_device,
    "_lazy_init": timeline.initialise,
    "_maybe_exchange_device": lambda index: _exchange_device(index),  # the compiler needs two objects
    "current_device": lambda: _index(),
    "current_stream": lambda device=None: _stream_numbered(_library.current_stream(), device),
    "default_stream": lambda device=None: _stream_numbered(0, device),
    "device": _OnDevice,
    "device_count": _device_count,
    "empty_cache": _always(None),
    "get_device_capability": _initialising((_PROPERTIES.major, _PROPERTIES.minor)),
    "get_device_name": _initialising(_PROPERTIES.name),
    "get_device_properties": _initialising(_PROPERTIES),
    "get_per_process_memory_fraction": _always(1.0),
    "get_rng_state": lambda device=None: _generator.get_state(),
    "get_rng_state_all": lambda: [_generator.get_state()],
    "init": timeline.initialise,
    "is_available": _always(True),
    "is_bf16_supported": _always(True),
    "is_current_stream_capturing": _always(False),
    "is_initialized": lambda: timeline.process == os.getpid(),
    "manual_seed": _generator.manual_seed,
    "manual_seed_all": _generator.manual_seed,
    "max_memory_allocated": lambda device=None: _library.peak_bytes(),
    "mem_get_info": lambda device=None: (_MEMORY_BYTES - _library.allocated_bytes(), _MEMORY_BYTES),
    "memory_allocated": lambda device=None: _library.allocated_bytes(),
    "memory_reserved": lambda device=None: _library.allocated_bytes(),
    "reset_peak_memory_stats": lambda device=None: _library.reset_peak_bytes(),
    "set_device": lambda device: _library.set_device(_index(device)),
    "set_rng_state": lambda state, device=None: _generator.set_state(state),
    "set_rng_state_all": lambda states: _generator.set_state(states[0]),
    "set_stream": lambda stream: _library.set_stream(stream.stream_id),
    "stream": _on_stream,
    "synchronize": lambda device=None: torch.accelerator.synchronize(),
}


def install():
    vars(torch.cuda).update(_REPLACEMENTS)
    torch.Tensor.is_pinned = lambda tensor, device=None: timeline.is_pinned(tensor)
    torch.Tensor.pin_memory = lambda tensor: torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    _replace_for_device_storage("resize_", _resize)
    _replace_for_device_storage("clone", lambda storage: _as_bytes(storage).clone().untyped_storage())
    _replace_for_device_storage("cpu", lambda storage: _as_bytes(storage).cpu().untyped_storage())
    torch.UntypedStorage.to = _move
    torch.backends.mha.set_fastpath_enabled(False)  # it needs nested tensors


def _move(storage, *, device, non_blocking=False):
    return _as_bytes(storage).to(device).untyped_storage()


def _replace_for_device_storage(name, replacement):
    original = getattr(torch.UntypedStorage, name)

    def method(storage, *args):
        return (replacement if storage.device.type == "cuda" else original)(storage, *args)

    setattr(torch.UntypedStorage, name, method)


def _resize(storage, size):
    torch.ops.simulated_gpu.resize_storage(storage, size)
    return storage


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
