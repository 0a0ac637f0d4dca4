"""The codecs that `compression=` takes, and `Codec`, from which your own derive."""

from lightning_dp.comm.codecs import BF16, FP8, FP16, Codec, Int4, Int8, PowerSGD, TopK

__all__ = ["BF16", "FP8", "FP16", "Codec", "Int4", "Int8", "PowerSGD", "TopK"]
