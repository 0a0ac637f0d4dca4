"""Channels on their own: each rule, and what all codecs promise."""

import math
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_dp.comm.codecs import CODECS, Segment, powersgd, resolve_codec
from lightning_dp.comm.codecs import codec as codec_module
from lightning_dp.comm.codecs.codec import even_block_bounds, plan_stripes
from lightning_dp.comm.codecs.formats import Sign
from lightning_dp.comm.groups import open_transport
from lightning_dp.comm.transport import Traffic
from lightning_dp.compression import FP8, Codec, Int4, Int8, PowerSGD, TopK
from tests.support.codec_rules import RULES, BlockRule, PowerSGDRule
from tests.support.ranks import run_ranks

SEGMENTS = [
    Segment("scalar", 0, ()),
    Segment("bias", 16, (37,)),
    Segment("matrix", 64, (64, 48)),
    Segment("filters", 3136, (40, 3, 4, 5)),
    Segment("empty", 5536, (0, 3)),
    Segment("last", 5552, (130,)),
]
NUMEL = 5700


class Rounding(Codec):
    """A user's codec, which would turn inf and NaN into numbers."""

    block_size = 50

    def encode(self, blocks):
        return (blocks.nan_to_num() * 8).round().clamp(-127, 127).to(torch.int8)

    def decode(self, codes):
        return codes / 8


ALL = {
    **CODECS,
    "structured": partial(TopK, 0.25, structured=True, decay=0.5),
    "powersgd_int8": partial(PowerSGD, 20, values="int8"),
    "powersgd_bf16": partial(PowerSGD, 3, values="bf16"),
    "sign": Sign,
    "own": Rounding,
}


def values(rank, step=0, segments=SEGMENTS):
    buffer, generator = torch.zeros(NUMEL), torch.Generator().manual_seed(100 * step + rank)
    for segment in segments:
        segment.within(buffer).normal_(generator=generator)
    return buffer


def connect(name="poison"):
    codec_module.piece_numel = powersgd.piece_numel = lambda _: 400
    codec_module.stripe_numel = lambda _: 1024  # many turns, and few in flight
    codec_module._BYTES_IN_FLIGHT = 2048
    return open_transport(name, dist.group.WORLD, torch.device("cpu"), Traffic())


def uneven_bounds(world_size):
    return [0, *[1000] * (world_size - 1), NUMEL]  # through a block, and with three ranks one has nothing


def reduced(channel, buffer, **settings):
    channel.all_reduce(buffer, **settings).wait()
    return buffer


def scattered(channel, buffer, bounds, **settings):
    rank = channel.transport.rank
    out = torch.ones(bounds[rank + 1] - bounds[rank], dtype=buffer.dtype)
    channel.reduce_scatter(buffer, bounds, out, **settings).wait()
    return out


def residual_of(channel):
    flat, state = torch.zeros(NUMEL), channel.state_dict()
    for segment in (segment for segment in SEGMENTS if segment.name in state):
        segment.within(flat).copy_(state[segment.name]["residual"])
    return flat


@pytest.mark.parametrize(("transport", "world_size"), [("p2p", 2), ("p2p", 3), ("poison", 3)])
def test_a_few_rounds_follow_each_rule(transport, world_size):
    bounds = uneven_bounds(world_size)

    def rounds():
        wire, results = connect(transport), {}
        for name in (*RULES, "powersgd"):
            codec = PowerSGD(rank=3) if name == "powersgd" else ALL[name]()
            channel = codec.open(wire, NUMEL, SEGMENTS)
            results[name] = [reduced(channel, values(wire.rank, step)) for step in range(3)]
            results[name] += [scattered(channel, values(wire.rank, 3), bounds)]
            results[name] += [scattered(channel, values(wire.rank, 4), bounds, add=True) - 1]
        return results

    results = run_ranks(world_size, rounds)
    inputs = [[values(rank, step) for rank in range(world_size)] for step in range(5)]
    expected = {"powersgd": [torch.zeros(NUMEL) for _ in inputs]}
    low_rank = PowerSGDRule(3)
    for result, buffers in zip(expected["powersgd"], inputs, strict=True):
        for segment in SEGMENTS:
            segment.within(result).copy_(low_rank(segment.name, [segment.within(b) for b in buffers]))
    for name in RULES:
        rule = BlockRule(name, [(s.offset, s.stop) for s in SEGMENTS], world_size, NUMEL)
        if name == "bf16":  # element by element, so whole chunks will do
            rule.block_size, whole = NUMEL, [0, *even_block_bounds(SEGMENTS, NUMEL, world_size, 1)[1:]]
            expected[name] = [rule.round(rule.reduce_scatter(buffers, whole)) for buffers in inputs[:3]]
        else:
            expected[name] = [rule.all_reduce(buffers) for buffers in inputs[:3]]
        expected[name] += [rule.reduce_scatter(buffers, bounds) for buffers in inputs[3:]]
    for name, wanted in expected.items():
        for result in results:
            torch.testing.assert_close(result[name][:3], results[0][name][:3], rtol=0, atol=0)
        joined = [torch.cat([result[name][step] for result in results]) for step in (3, 4)]
        torch.testing.assert_close(
            results[0][name][:3] + joined, wanted, rtol=0, atol=2e-5, msg=lambda text, n=name: f"{n}: {text}"
        )


def test_one_rank_rounds_nothing_and_keeps_nothing():
    def alone():
        wire = connect()
        for codec in ALL.values():
            channel = codec().open(wire, NUMEL, SEGMENTS)
            assert torch.equal(reduced(channel, values(0)), values(0))
            assert torch.equal(scattered(channel, values(0), [0, NUMEL]), values(0))
            assert channel.state_dict() == {}

    run_ranks(1, alone)


def test_results_and_residuals_add_up_to_the_true_means():
    def rounds():
        wire = connect()
        for codec in (Int4(), TopK(), PowerSGD(2), Sign(), Rounding(), FP8(error_feedback=True)):
            channel, total = codec.open(wire, NUMEL, SEGMENTS), torch.zeros(NUMEL)
            for step in range(6):
                # Nobody has a gradient for the matrix in odd steps, so its result is thrown away.
                used = [segment for segment in SEGMENTS if segment.name != "matrix" or step % 2 == 0]
                idle = {"matrix"} if step % 2 else set()
                result = reduced(channel, values(wire.rank, step, used), idle=idle)
                assert not (idle and SEGMENTS[2].within(result).any())
                total += result - sum(values(rank, step, used) for rank in range(3)) / 3
            wire.all_reduce(residual := residual_of(channel)).wait()
            assert residual.any()
            torch.testing.assert_close(total, -residual, rtol=0, atol=1e-4)

    run_ranks(3, rounds)


def test_an_overflow_shows_everywhere_and_only_once():
    def rounds():
        wire = connect()
        for codec in ALL.values():
            channel = codec().open(wire, NUMEL, SEGMENTS)
            for place in (20, 1500, 5600):
                for bad in (math.inf, -math.inf, math.nan):
                    buffer = values(wire.rank)
                    buffer[place] = bad if wire.rank else 0
                    assert not reduced(channel, buffer.clone())[place].isfinite(), codec
                    chunk = scattered(channel, buffer, uneven_bounds(2))
                    if wire.rank == (place >= 1000):
                        assert not chunk[place - 1000 * wire.rank].isfinite(), codec
                    after = reduced(channel, values(wire.rank))
                    assert after.isfinite().all() and SEGMENTS[2].within(after).any(), codec

    run_ranks(2, rounds)


def test_each_tensor_keeps_its_precision_beside_a_much_larger_one():
    sizes = dict(zip([s.name for s in SEGMENTS], [1e20, 1e-20, 1e10, 1e-10, 1, 0], strict=True))
    limits = {"bf16": 0.005, "fp16": 0.001, "fp8": 0.05, "int8": 0.02, "int4": 0.2}

    def sized(rank):
        buffer = values(rank)
        for segment in SEGMENTS:
            segment.within(buffer).mul_(sizes[segment.name])
        return buffer

    def rounds():
        wire, mean = connect(), (sized(0) + sized(1)).double() / 2
        for name, limit in limits.items():
            error = reduced(ALL[name]().open(wire, NUMEL, SEGMENTS), sized(wire.rank)) - mean
            for segment in SEGMENTS:
                assert segment.within(error).norm() <= limit * segment.within(mean).norm(), (name, segment)

    run_ranks(2, rounds)


def test_16_bit_buffers_are_summed_in_fp32():
    def rounds():
        wire = connect("p2p")
        for codec in ALL.values():
            for dtype in (torch.bfloat16, torch.float16):
                narrow = (values(wire.rank) + 10 * values(9)).mul_(1000).to(dtype)  # an fp16 sum overflows
                expected = reduced(codec().open(wire, NUMEL, SEGMENTS), narrow.float()).to(dtype)
                assert torch.equal(reduced(codec().open(wire, NUMEL, SEGMENTS), narrow), expected), codec

    run_ranks(3, rounds)


def test_state_moves_to_another_layout():
    def rounds():
        wire = connect()
        moved = [Segment("matrix", 128, (64, 48)), Segment("new", 3200, (50, 50))]
        for codec in (Int4(), PowerSGD(2)):
            old, new = codec.open(wire, NUMEL, SEGMENTS), codec.open(wire, NUMEL, moved)
            reduced(old, values(wire.rank))
            new.load_state_dict(old.state_dict())
            assert old.state_dict()["matrix"]["residual"].any()
            torch.testing.assert_close(new.state_dict()["matrix"], old.state_dict()["matrix"], rtol=0, atol=0)
            assert not new.state_dict()["new"]["residual"].any()

    run_ranks(2, rounds)


def test_traffic_counts_what_is_sent_and_meets_the_targets():
    shapes = [(1536, 512), (1536,), (512, 512), (512,), (2048, 512), (2048,), (512, 2048), (512,)]
    segments, numel = [], 0
    for number, shape in enumerate(shapes):
        segments.append(Segment(str(number), numel, shape))
        numel += math.prod(shape)
    savings = {"bf16": 2, "fp16": 1.95, "fp8": 3.8, "int8": 3.8, "int4": 7, "topk": 24, "sign": 28}
    savings |= {"structured": 20.5, "powersgd_int8": 65}

    def rounds():
        wire = open_transport("p2p", dist.group.WORLD, torch.device("cpu"), Traffic())
        post, posted = wire._post, []

        def counting(outgoing, incoming):
            posted.append(outgoing[1 - wire.rank].nbytes)
            return post(outgoing, incoming)

        wire._post = counting
        for name, saving in {**savings, "powersgd": 40}.items():
            channel = ALL[name]().open(wire, numel, segments)
            wire.traffic.bytes_sent, posted[:] = 0, []
            reduced(channel, torch.ones(numel))
            assert wire.traffic.bytes_sent == sum(posted) <= 4 * numel / saving, name
            scattered(channel, torch.ones(numel), [0, 1000, numel])
            assert wire.traffic.bytes_sent == sum(posted), name

    run_ranks(2, rounds)


def test_fp8_decodes_every_code_as_torch_does():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(2, 128)[:, :127]
    assert torch.equal(FP8().decode(codes, torch.ones(2, 1)), codes.float())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40)), max_size=6),
    st.integers(1, 5),
    st.integers(1, 9),
    st.integers(1, 50),
)
def test_turns_cover_each_element_once_and_ranks_agree(gaps_and_sizes, world_size, block_size, piece):
    segments, numel = [], 0
    for gap, size in gaps_and_sizes:
        segments.append(Segment("", numel + gap, (size,)))
        numel += gap + size
    bounds = even_block_bounds(segments, numel, world_size, block_size)
    plans = [plan_stripes(segments, bounds, rank, block_size, piece) for rank in range(world_size)]
    owned = [element for plan in plans for turn in plan for part in turn.own.ranges for element in part]
    assert owned == [element for segment in segments for element in range(segment.offset, segment.stop)]
    for turns in zip(*plans, strict=True):
        for rank, turn in enumerate(turns):
            assert turn.rows == [other.own.rows * (peer != rank) for peer, other in enumerate(turns)]


def own_codec(**members):
    return type("Own", (Rounding,), members)()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "zip", "`compression='zip'`.*'fp8', 'int8'"),
        (lambda: ["fp8"], "is not valid"),
        (lambda: Int8, r"instance: `Int8\(\)`"),
        (lambda: Int8(block_size=0), "`block_size=0`"),
        (lambda: Int8(error_feedback="yes"), "`error_feedback='yes'`"),
        (lambda: Int4(block_size=33), "even"),
        (lambda: TopK(density=10), "`density=10`"),
        (lambda: TopK(structured=True), "`density=0.25`, not 0.08"),
        (lambda: TopK(0.25, structured="yes"), "`structured='yes'`"),
        (lambda: TopK(decay=1.5), "`decay=1.5`"),
        (lambda: PowerSGD(values="int4"), "`values='int4'`.*'int8'"),
        (lambda: PowerSGD(rank=0), "`rank=0`"),
        (Codec, "needs an `encode` and a `decode`"),
        (lambda: own_codec(encode=lambda _, blocks: blocks.flatten()), "one row for each block"),
        (lambda: own_codec(encode=lambda _, blocks: blocks.mul_(2)), "must not change its input"),
        (lambda: own_codec(decode=lambda _, codes: codes.flatten()), r"shape \(blocks, 50\)"),
    ],
)
def test_a_bad_codec_is_refused_at_once(make, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        resolve_codec(make())


def test_codecs_survive_pickling():
    for codec in (Int4(32, False), TopK(0.5), PowerSGD(2), Rounding(10)):
        assert repr(pickle.loads(pickle.dumps(codec))) == repr(codec) != repr(type(codec)())


def test_codecs_that_an_earlier_release_pickled_get_the_new_options_defaults():
    for codec, saved in ((TopK(), {"density": 0.08}), (PowerSGD(), {"rank": 8})):
        vars(old := object.__new__(type(codec))).update(saved)
        assert {name: getattr(old, name) for name in vars(codec)} == vars(codec)


def test_structured_top_k_keeps_every_pair_of_places_and_levels():
    places, levels = torch.combinations(torch.arange(8)), torch.cartesian_prod(*[torch.arange(-5.0, 6)] * 2)
    groups = torch.zeros(len(places), 128, 8)
    groups[:, :121].scatter_(2, places[:, None].expand(-1, 121, 2), levels.expand(len(places), 121, 2))
    codec, blocks = TopK(0.25, structured=True), groups.mT.flatten(1)
    assert torch.equal(codec.decode(*codec.encode(blocks)), blocks)


def test_powersgd_with_rounded_values_stays_near_fp32_and_ranks_agree():
    def rounds():
        wire = connect()
        channels = [PowerSGD(3, name).open(wire, NUMEL, SEGMENTS) for name in ("fp32", "bf16", "int8")]
        return [[reduced(channel, values(wire.rank, step)) for step in range(2)][-1] for channel in channels]

    (exact, *rounded), *others = run_ranks(3, rounds)
    for other in others:
        torch.testing.assert_close(other[1:], rounded, rtol=0, atol=0)
    for result in rounded:
        assert 0 < (result - exact).norm() < 0.03 * exact.norm()


def test_powersgd_leaves_rows_without_a_gradient_at_zero_and_finds_columns_that_wake():
    def run():
        matrix = SEGMENTS[2]
        channel, results = PowerSGD(4).open(connect(), NUMEL, [matrix]), []
        for step, columns in enumerate([slice(24, None)] * 3 + [slice(24)] * 3):
            buffer = values(dist.get_rank(), step, [matrix])
            matrix.within(buffer)[0] = matrix.within(buffer)[:, columns] = 0
            channel.forget([matrix.name])
            results.append(matrix.within(reduced(channel, buffer)))
        return torch.stack(results)

    results, _ = run_ranks(2, run)
    assert not results[:, 0].any()
    assert results[3:, 1:, 24:].all()
