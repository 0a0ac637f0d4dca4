"""Codecs: how gradients, deltas and weights are made smaller on the wire."""

from lightning_dp.comm.codecs.channel import Channel, Segment
from lightning_dp.comm.codecs.codec import Codec
from lightning_dp.comm.codecs.formats import BF16, FP8, FP16, Int4, Int8, TopK
from lightning_dp.comm.codecs.names import resolve_codec, resolve_weight_codec
from lightning_dp.comm.codecs.powersgd import PowerSGD

__all__ = [
    "BF16",
    "FP8",
    "FP16",
    "Channel",
    "Codec",
    "Int4",
    "Int8",
    "PowerSGD",
    "Segment",
    "TopK",
    "resolve_codec",
    "resolve_weight_codec",
]
