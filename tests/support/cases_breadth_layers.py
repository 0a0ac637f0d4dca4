"""The layer types of `torch.nn`, several to a model."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.data import DataLoader

from tests.support.training import WIDTH, Case

ROWS = 40


class OneForward(Case):
    """For layers whose forward changes their state: one process runs all ranks' samples as one batch."""

    def training_step(self, batch):
        ranks = range(self.world_size) if self.trainer.world_size == 1 else [self.global_rank]
        x, y = map(torch.cat, zip(*(self.data(batch, rank) for rank in ranks), strict=True))
        return nn.functional.mse_loss(self(x), y)


class Validated(Case):
    def val_dataloader(self):
        return DataLoader(range(1), batch_size=None)

    def validation_step(self, batch):
        self.seen.append(self(self.data(batch, 0)[0]))


def tokens(x):
    return (x[:, :3].abs() * 1000).long() % ROWS


class Embeddings(Case):
    settings = {}  # noqa: RUF012

    def build(self):
        self.table = nn.Embedding(ROWS, WIDTH, padding_idx=3, **self.settings)
        self.bag = nn.EmbeddingBag(ROWS, WIDTH, padding_idx=5, **self.settings)

    def features(self, x, batch=0, rank=0):
        looked_up = self.table(tokens(x)).mean(1)
        if (batch + rank) % 3:
            looked_up = looked_up + self.bag(input=tokens(x + 1))
        return super().features(x + looked_up)


class EmbeddingsWithMaxNorm(Embeddings):
    settings = {"max_norm": 1.0}  # noqa: RUF012

    def build(self):
        super().build()
        self.bag.requires_grad_(False)

    def training_step(self, batch):
        if self.trainer.world_size == 1:  # a second forward must not edit what the first has saved
            with torch.no_grad():
                super().training_step(batch)
        return super().training_step(batch)


class SparseEmbeddingsWithAdagrad(Embeddings):
    settings = {"sparse": True}  # noqa: RUF012

    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": 2}

    def optimizer(self, params):
        return torch.optim.Adagrad(params, 0.05, initial_accumulator_value=0.1, lr_decay=0.1)

    def on_before_optimizer_step(self, optimizer):
        assert self.table.weight.grad.is_sparse
        self.seen.append(self.table.weight.grad.to_dense())


class SparseAdamBesideOthers(Embeddings):
    """The table that is tied to a dense layer has a dense gradient, and `spare` has none."""

    settings = {"sparse": True}  # noqa: RUF012

    def build(self):
        super().build()
        self.automatic_optimization = False
        self.functional = nn.Parameter(torch.randn(ROWS, WIDTH))
        self.tied, self.spare = (nn.Embedding(ROWS, WIDTH, sparse=True) for _ in range(2))

    def features(self, x, batch=0, rank=0):
        rows = nn.functional.embedding(tokens(x), self.functional, sparse=True) + self.tied(tokens(x))
        return super().features(x, batch, rank) + rows.mean(1) + (self.tied.weight.mean(0) if rank else 0)

    def configure_optimizers(self):
        return (
            torch.optim.SparseAdam([self.table.weight, self.functional, self.spare.weight], 0.05, eps=0.01),
            torch.optim.SGD([self.bag.weight, self.tied.weight], 0.1, momentum=0.9),
            self.optimizer([*self.blocks.parameters(), *self.head.parameters()]),
        )

    def training_step(self, batch):
        self.manual_backward(self.over_ranks(self.loss, batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


class LazyLayers(Case):
    """They get their shapes in the first forward, and `late` only in the third."""

    def build(self):
        self.head, self.late = nn.LazyLinear(3), nn.LazyLinear(WIDTH)
        self.convolution = nn.Sequential(nn.LazyConv1d(3, 3, padding=1), nn.LazyBatchNorm1d().eval())

    def on_train_batch_start(self, batch, index):
        torch.manual_seed(7 + self.global_rank)  # rank 0's values must win

    def features(self, x, batch=0, rank=0):
        x = self.convolution(super().features(x).view(-1, 3, 4)).flatten(1)
        return self.late(x) if batch >= 2 else x


class LazyLayerOnOneRank(Case):
    def build(self):
        self.automatic_optimization = False
        self.extra = nn.LazyLinear(WIDTH)

    def on_train_start(self):
        torch.manual_seed(7)

    def features(self, x, batch=0, rank=0):
        return self.extra(super().features(x)) if rank == 1 else super().features(x)

    def training_step(self, batch):
        self.over_ranks(self.loss, batch).backward()
        self.optimizers().step()
        self.zero_grad()


class RecurrentLayers(Validated):
    def build(self):
        self.rnn = nn.RNN(WIDTH, WIDTH, 2)
        self.gru = nn.GRU(WIDTH, WIDTH // 2, bidirectional=True)
        self.lstm = nn.LSTM(WIDTH, 2 * WIDTH, proj_size=WIDTH)
        self.cells = nn.ModuleList([nn.GRUCell(WIDTH, WIDTH), nn.RNNCell(WIDTH, WIDTH)])
        parametrizations.weight_norm(self.rnn, "weight_hh_l0")

    def features(self, x, batch=0, rank=0):
        self.gru.flatten_parameters()
        packed = nn.utils.rnn.pack_sequence([x, x[:2]])
        x = x + nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0])[0].sum(1)
        x = x + self.lstm(self.rnn(x)[0])[0]
        return self.cells[1](x, self.cells[0](x))


class TransformerWithFastPaths(Validated):
    def build(self):
        self.transformer = nn.Transformer(WIDTH, 2, 2, 1, 16, dropout=0, batch_first=True)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.cross = nn.MultiheadAttention(WIDTH, 2, kdim=6, vdim=6, add_bias_kv=True, batch_first=True)

    def features(self, x, batch=0, rank=0):
        x = x.view(2, 2, WIDTH)
        padding = torch.tensor([[False, False], [False, True]], device=x.device)
        x = self.transformer(x, x, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return (x + self.cross(x, x[..., :6], x[..., 6:])[0]).flatten(0, 1)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).t()


class Reparametrized(OneForward, Validated):
    def build(self):
        self.square = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
        nn.utils.spectral_norm(self.blocks[0][0])
        parametrizations.spectral_norm(self.blocks[0][2])
        nn.utils.weight_norm(self.blocks[1][0])
        parametrizations.weight_norm(self.blocks[1][2])
        prune.l1_unstructured(self.blocks[2][0], "weight", 0.3)
        parametrizations.orthogonal(self.square[0])
        parametrize.register_parametrization(self.square[1], "weight", Symmetric())

    def features(self, x, batch=0, rank=0):
        with parametrize.cached():
            return self.square(self.square(super().features(x)))


class ReparametrizedInMidRun(Case):
    def on_train_batch_start(self, batch, index):
        if batch == 1:
            prune.l1_unstructured(self.blocks[0][0], "weight", 0.3)
            parametrizations.weight_norm(self.head)
            self.trainer.optimizers[0].add_param_group({"params": self.head.parametrizations.parameters()})
        if batch == 4:
            prune.remove(self.blocks[0][0], "weight")


class NormsAndContainers(OneForward, Validated):
    def build(self):
        self.norms = nn.Sequential(
            nn.Conv1d(3, 20, 1),
            nn.SyncBatchNorm(20),
            nn.PReLU(20),
            nn.GroupNorm(2, 20),
            nn.InstanceNorm1d(20, affine=True, eps=0.1),
            nn.LayerNorm([20, 4]),
            nn.RMSNorm([20, 4]),
            nn.ConvTranspose1d(20, 3, 1),
        )
        self.listed = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 4 for _ in range(2))
        self.named = nn.ParameterDict({"mix": torch.randn(WIDTH, WIDTH) / 4})
        self.bilinear = nn.Bilinear(WIDTH, WIDTH, WIDTH)
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(WIDTH, ROWS, [10, 36], div_value=2)

    def features(self, x, batch=0, rank=0):
        self.targets = tokens(x)[:, 0]
        x = self.norms(x.view(-1, 3, 4)).flatten(1)
        x = x + self.bilinear(x @ self.listed[0] @ self.listed[1], x @ self.named["mix"])
        return x + 0.1 * self.softmax(x, self.targets).output.unsqueeze(1)


class SyncBatchNormBeforeLayersThatSomeRanksSkip(OneForward):
    def build(self):
        self.blocks[0].insert(1, nn.SyncBatchNorm(WIDTH + 7))

    def features(self, x, batch=0, rank=0):
        x = self.blocks[0](x)
        ranks = range(self.world_size) if self.trainer.world_size == 1 else [self.global_rank]
        parts = zip(ranks, x.chunk(len(ranks)), strict=True)
        return torch.cat(
            [self.blocks[1](part) if rank == self.global_step % 2 else part for rank, part in parts]
        )


CASES = [
    Embeddings,
    EmbeddingsWithMaxNorm,
    SparseEmbeddingsWithAdagrad,
    SparseAdamBesideOthers,
    LazyLayers,
    LazyLayerOnOneRank,
    RecurrentLayers,
    TransformerWithFastPaths,
    Reparametrized,
    ReparametrizedInMidRun,
    NormsAndContainers,
    SyncBatchNormBeforeLayersThatSomeRanksSkip,
]
