"""DiLoCo with `asynchronous=True`."""

import time

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_dp.diloco.elastic import rounds
from lightning_dp.diloco.elastic.coordinator import Coordinator
from lightning_dp.diloco.elastic.membership import Ask, slot_of
from tests.support.diloco import assert_close, assert_equal, variant
from tests.support.elastic import Scripted, assert_agree, die, fit, job_of, wait_for_a_joiner, wait_until
from tests.support.ranks import run_ranks
from tests.support.training import weights_of

ASYNC = {"asynchronous": True}


class Traced(Scripted):
    """Notes the batches that it trains, and its keeper notes who takes part in each merge."""

    batches = 14

    def on_fit_start(self):
        super().on_fit_start()
        commit = Coordinator._commit

        def note(coordinator, merge, record):
            askers = [slot_of(token) for token in merge.plan.askers]
            self.seen.append((Ask(merge.plan.kind).name, askers))
            commit(coordinator, merge, record)

        Coordinator._commit = note
        ask_and_wait = rounds.ElasticRounds.ask_and_wait
        rounds.ElasticRounds.ask_and_wait = lambda *args: (
            self.seen.append(("asks", None)),
            ask_and_wait(*args),
        )[1]

    def training_step(self, batch):
        self.seen.append(("batch", batch))
        return super().training_step(batch)


def render(traces, rate=0.7, beta=0.9):
    """Delayed Nesterov in one process, for the order of arrivals and the batches of a real run."""
    count, server = len(traces), Traced()
    models = [Traced() for _ in traces]
    inner = [model.optimizer(model.parameters()) for model in models]
    flat, load = torch.nn.utils.parameters_to_vector, torch.nn.utils.vector_to_parameters
    theta = flat(server.parameters()).detach()
    bases, momentum, pending = [theta] * count, torch.zeros_like(theta), torch.zeros_like(theta)
    stretches = []
    for trace in traces:
        own = [[]]
        for kind, batch in trace:
            own += [[]] * (kind == "asks" and bool(own[-1]))
            own[-1] += [batch] * (kind == "batch")
        stretches.append(iter(own))

    def delta_of(replica):
        for batch in next(stretches[replica], []):
            inner[replica].zero_grad()
            models[replica].loss(batch, replica).backward()
            inner[replica].step()
        return bases[replica] - flat(models[replica].parameters()).detach()

    arrivals = [askers[0] for kind, askers in traces[0] if kind == "ROUND"]
    for number, replica in enumerate(arrivals, 1):
        delta = delta_of(replica)
        pending = pending + delta
        if number % count:
            theta = theta - rate * delta / count
        else:
            momentum, pending = beta * momentum + pending / count, torch.zeros_like(theta)
            theta = theta - rate * (beta * momentum + delta / count)
        bases[replica] = theta
        load(theta.clone(), models[replica].parameters())
    load(theta - sum(map(delta_of, range(count))) / count, server.parameters())
    return weights_of(server), len(arrivals)


def test_it_follows_delayed_nesterov(tmp_path):
    with job_of(tmp_path, 3) as job:
        job.start(range(3), fit, Traced, {**ASYNC, "sync_every": 3})
        results = job.results(range(3))
    assert_agree(results)
    expected, arrivals = run_ranks(None, render, [result["seen"] for result in results])[0]
    assert arrivals > 3
    assert_close(results[0]["weights"], expected, 1e-5)


def test_steps_in_a_round_fit_the_speed():
    assert [rounds.steps_in_round(50, speed, [2.0, 6.0, 0.0]) for speed in (9, 6, 2, 0.01, 0)] == [
        50,
        50,
        16,
        1,
        50,
    ]


class Paced(Traced):
    batches = 20

    def training_step(self, batch):
        time.sleep(0.05 if self.global_rank else 0.4)
        return super().training_step(batch)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def test_a_slow_replica_takes_fewer_steps_and_still_saves_the_final_model(tmp_path):
    def train():
        settings = {"callbacks": [ModelCheckpoint(".", save_top_k=-1)], "enable_checkpointing": True}
        return fit(Paced, {**ASYNC, "sync_every": 10}, max_epochs=3, **settings)

    with job_of(tmp_path, 2) as job:
        job.start(range(2), train)
        slow, fast = results = job.results(range(2))
    assert_agree(results)
    assert len(slow["steps"]) < 0.6 * len(fast["steps"])
    assert sum(event == ("ROUND", [0]) for event in fast["seen"]) >= 3
    assert slow["global_step"] == fast["global_step"] == 60 and slow["lr"] == fast["lr"]
    assert len(list(tmp_path.glob("*.ckpt"))) == 3
    assert_equal(torch.load(tmp_path / "epoch=2-step=60.ckpt")["state_dict"], fast["weights"])


@pytest.mark.parametrize("compression", [None, "int8"])
def test_it_survives_a_death_and_admits_a_joiner(tmp_path, compression):
    def wait_for_its_first_step():
        wait_until(lambda: any(tmp_path.glob("0.at1?")))

    script = {(0, 1): die, (1, 9): wait_for_a_joiner, (1, 14): wait_for_its_first_step}
    strategy = {**ASYNC, "heartbeat_timeout": 4, "compression": compression}
    with job_of(tmp_path, 2) as job:
        job.start(range(2), fit, variant(Scripted, script=script, batches=18), strategy)
        job.await_file("1.at9")
        job.await_exit(0)
        job.start([0], fit, variant(Scripted, batches=18), strategy)
        joiner, survivor = results = job.results(range(2))
    assert_agree(results)
    assert survivor["writes"] and joiner["steps"][0] > 9 and joiner["global_step"] == 18
