"""The costs of `FSDP2Strategy`, read off the units that it would shard."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lightning_dp.cli.plan.costs import Estimate, State, Timeline, Transfer
from lightning_dp.cli.plan.settings import Cluster
from lightning_dp.cli.plan.wire import META, DryTransport
from lightning_dp.cli.plan.workload import Layer, Workload
from lightning_dp.strategies.fsdp2.replicated import unshardable
from lightning_dp.strategies.fsdp2.settings import Settings, choose_mesh
from lightning_dp.strategies.fsdp2.sharding import assign_parameters, autocast_rounds, precision_policy


@dataclass
class _Unit:
    """The bytes of one rank's shards, in the dtypes in which they travel."""

    gathered: int = 0
    gradients: int = 0
    reduced: int = 0


class FSDP2Costs:
    def __init__(self, work: Workload, cluster: Cluster, sharding_strategy: str) -> None:
        self._work, self._cluster, self._sharding_strategy = work, cluster, sharding_strategy
        self._mesh = choose_mesh(sharding_strategy, None, 1, cluster.nodes, cluster.ranks_per_node)
        self._transport = DryTransport(self._mesh.shard)
        self._state = State(weights=work.buffer_bytes)
        self._units: dict[nn.Module, _Unit] = {}
        settings = Settings(self._mesh, META, work.job.precision, True, cpu_offload=False, float8=False)
        reduce_dtype = precision_policy(settings).reduce_dtype
        plain = unshardable(work.model)
        for param in plain:
            self._hold(param, param.numel(), param.dtype)
        self._plain_bytes = sum(param.nbytes for param in plain if param.requires_grad)
        for module, parameters in assign_parameters(work.model, work.blocks, set(plain))[0].items():
            unit = self._units[module] = _Unit()
            for places in parameters:
                param = places[0].parameter(work.model)
                stored = param.dtype
                if settings.low_dtype is not None:  # the model is not cast, and what trains is kept in fp32
                    stored = torch.float32 if param.requires_grad else work.built_dtypes[id(param)]
                rounds = not settings.autocasts or all(autocast_rounds(p.owner(work.model)) for p in places)
                whole = settings.low_dtype if settings.low_dtype is not None and rounds else stored
                shard = math.ceil(len(param) / self._mesh.shard) * (param.numel() // len(param))
                self._hold(param, shard, stored)
                unit.gathered += shard * whole.itemsize
                unit.gradients += shard * whole.itemsize * param.requires_grad
                unit.reduced += shard * (reduce_dtype or stored).itemsize * param.requires_grad

    def _hold(self, param: Tensor, numel: int, dtype: torch.dtype) -> None:
        self._state.weights += numel * dtype.itemsize
        self._state.gradients += numel * dtype.itemsize * param.requires_grad
        self._state.optimizer += self._work.state_bytes(param, numel)

    def estimate(self, name: str, recompute: bool) -> Estimate:
        arguments = {} if self._mesh.replicate == 1 else {"sharding_strategy": self._sharding_strategy}
        estimate = Estimate(name, "FSDP2Strategy", arguments, recompute, device=replace(self._state))
        root, *blocks = self._units.values()
        # A block is gathered into a buffer and copied out of it, while the one before is still in use.
        busiest = max((3 * unit.gathered + unit.gradients + unit.reduced for unit in blocks), default=0)
        estimate.working = self._mesh.shard * (root.gathered + root.gradients + max(busiest, root.reduced))
        estimate.activations = self._work.activation_bytes(recompute)
        batches = self._work.job.accumulate_grad_batches
        estimate.add(self._play(recompute), batches)
        estimate.sent_between = batches * sum(map(self._between_replicas, self._units.values()))
        return estimate

    def _between_replicas(self, unit: _Unit) -> int:
        return DryTransport(self._mesh.replicate).all_reduce_bytes(unit.reduced)

    def _transfer(self, shard_bytes: int) -> Transfer:
        """With even shards, a gather and a reduce-scatter send the same."""
        bounds = range(0, shard_bytes * self._mesh.shard + 1, shard_bytes or 1)
        sent = self._transport.all_gather_bytes(bounds, torch.uint8) if shard_bytes else 0
        return Transfer(sent, sent / self._cluster.speed_among(self._mesh.shard))

    def _play(self, recompute: bool) -> Timeline:
        """One batch. On a CPU, which has no streams, only backward's gathers overlap with anything."""
        work, line = self._work, Timeline(self._cluster.accelerator)
        streams = self._cluster.accelerator != "cpu"
        root, *blocks = self._units.values()
        layers: dict[nn.Module | None, list[Layer]] = {block: [] for block in (*work.blocks, None)}
        for layer in work.layers:
            layers[layer.block].append(layer)
        *by_block, outside = layers.values()
        replicas_done = 0.0

        def gather(position: int) -> float:
            return line.start(self._transfer(blocks[position].gathered)) if 0 <= position < len(blocks) else 0

        def reduce(unit: _Unit) -> float:
            nonlocal replicas_done
            done = line.start(self._transfer(unit.reduced))
            seconds = self._between_replicas(unit) / self._cluster.speed_between_replicas
            replicas_done = max(replicas_done, done) + seconds
            line.wait(0 if streams else replicas_done)
            return done

        line.wait(line.start(self._transfer(root.gathered)))
        upcoming = gather(0) if streams else 0.0
        for position, members in enumerate(by_block):
            line.wait(upcoming if streams else gather(position))
            upcoming = gather(position + 1) if streams else 0
            line.compute(sum(work.seconds(layer.forward) for layer in members))
        line.compute(sum(work.seconds(layer.forward + layer.backward) for layer in outside))
        upcoming = reduced = 0.0  # the last block has stayed gathered
        for position, members in reversed(list(enumerate(by_block))):
            if not any(layer.has_backward for layer in members):
                break
            line.wait(upcoming)
            upcoming = gather(position - 1)
            line.compute(sum(work.backward_seconds(layer, recompute) for layer in members))
            line.wait(reduced)  # there is one buffer for the gradients in flight
            reduced = reduce(blocks[position])
        reduce(root)
        plain = DryTransport(self._cluster.ranks).all_reduce_bytes(self._plain_bytes)
        line.start(Transfer(plain, plain / self._cluster.speed_among(self._cluster.ranks)))
        line.wait(max(line.link_free, replicas_done))
        return line
