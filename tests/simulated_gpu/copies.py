"""Copies between host and device. One that does not block is unfinished until the host has waited."""

from collections import Counter
from typing import NamedTuple

import torch

from tests.simulated_gpu.memory import Span, host_alias, on_host
from tests.simulated_gpu.timeline import Launch, timeline

bytes_copied = Counter()
"""By "upload" or "download", and stream."""


class _Copy(NamedTuple):
    launch: Launch
    pinned: torch.Tensor
    values: torch.Tensor


_uploads, _downloads = [], []


def copy_(target, source, non_blocking=False):
    if not target.numel():
        return target
    with timeline.lock, torch.no_grad():
        launch = timeline.launch([source], [target])
        if target.is_cuda == source.is_cuda:
            host_alias(target).copy_(host_alias(source))
        elif target.is_cuda:
            bytes_copied["upload", launch.stream] += target.nbytes
            _upload(launch, on_host(target), source, non_blocking)
        else:
            bytes_copied["download", launch.stream] += source.nbytes
            _download(launch, target, on_host(source), non_blocking)
    return target


def _upload(launch, target, source, non_blocking):
    # Pageable memory, and values that need converting, are read before the call returns.
    is_direct = timeline.is_pinned(source) and source.dtype == target.dtype
    if not non_blocking:
        timeline.wait_for_current_stream()
    arriving = _ordered_before(launch, source, _downloads) if is_direct else []
    for download in arriving:
        download.pinned.copy_(download.values)
    target.copy_(source)
    for download in arriving:
        _spoil(download.pinned)
    if non_blocking and is_direct:
        _uploads.append(_Copy(launch, on_host(source), source.clone()))


def _download(launch, target, source, non_blocking):
    for upload in _ordered_before(launch, target, _uploads):
        _end_upload(upload)
    _ordered_before(launch, target, _downloads)
    if non_blocking and timeline.is_pinned(target):
        pinned = on_host(target)
        _downloads.append(_Copy(launch, pinned, torch.empty_like(pinned).copy_(source)))
        _spoil(pinned)
    else:
        timeline.wait_for_current_stream()
        target.copy_(source)


def _ordered_before(launch, pinned, copies):
    """Those of `copies` that use the same host memory, each of which must end before `launch`."""
    span, clock = Span.of(pinned), timeline.clock_of(launch.stream)
    overlapping = [copy for copy in copies if span.overlaps(Span.of(copy.pinned))]
    for copy in overlapping:
        if not copy.launch.is_before(clock):
            timeline.faults[f"race: the copies at {launch.site} and {copy.launch.site} overlap"] += 1
    return overlapping


def _spoil(pinned):
    pinned.fill_(float("nan") if pinned.is_floating_point() else 99)


def _end_upload(upload):
    _uploads[:] = [other for other in _uploads if other is not upload]
    span = Span.of(upload.pinned)
    if any(span.overlaps(Span.of(download.pinned)) for download in _downloads):
        return  # the values are those of a download, which the host cannot see yet
    if not torch.allclose(upload.pinned, upload.values, rtol=0, atol=0, equal_nan=True):
        timeline.faults[f"race: the host changed memory during its upload at {upload.launch.site}"] += 1


def _end_awaited_copies():
    with torch.inference_mode():
        for download in _downloads:
            if download.launch.is_before(timeline.host):
                download.pinned.copy_(download.values)
        _downloads[:] = [copy for copy in _downloads if not copy.launch.is_before(timeline.host)]
        for upload in [copy for copy in _uploads if copy.launch.is_before(timeline.host)]:
            _end_upload(upload)


timeline.after_host_wait.append(_end_awaited_copies)
