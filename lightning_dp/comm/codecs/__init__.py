"""Codecs make gradients, deltas and weights smaller on the wire. This module resolves their names."""

from lightning_dp import _values
from lightning_dp.comm.codecs.codec import Channel, Codec, Segment
from lightning_dp.comm.codecs.formats import BF16, FP8, FP16, Int4, Int8, TopK
from lightning_dp.comm.codecs.powersgd import PowerSGD

__all__ = ["BF16", "FP8", "FP16", "Channel", "Codec", "Int4", "Int8", "PowerSGD", "Segment", "TopK"]
CODECS: dict[str, type[Codec]] = {
    "bf16": BF16,
    "fp16": FP16,
    "fp8": FP8,
    "int8": Int8,
    "int4": Int4,
    "topk": TopK,
    "powersgd": PowerSGD,
}


def resolve_codec(compression: Codec | str | None, argument: str = "compression") -> Codec | None:
    if _values.optional(compression) is None:
        return None
    if isinstance(compression, str) and compression.lower() in CODECS:
        return CODECS[compression.lower()]()
    if isinstance(compression, Codec):
        compression.check()
        return compression
    hint = ""
    if isinstance(compression, type) and issubclass(compression, Codec):
        hint = f" Pass an instance: `{compression.__name__}()`."
    raise ValueError(
        f"`{argument}={compression!r}` is not valid. Choose from: None, {', '.join(map(repr, CODECS))}, "
        f"or a `lightning_dp.compression.Codec`.{hint}"
    )


def resolve_weight_codec(compression: Codec | str | None) -> Codec | None:
    codec = resolve_codec(compression, "weight_compression")
    if codec and (codec.sends_a_part or codec.error_feedback or type(codec).open is not Codec.open):
        raise ValueError(
            f"`weight_compression={compression!r}` is not valid: a gather must bring every weight at once, "
            "with no error feedback. Use 'int8', 'fp8', 'int4', 'bf16' or 'fp16'."
        )
    return codec
