"""The transformer that stands in for a bare parameter count. It is never run."""

from torch import Tensor, nn

_WIDTH_A_BLOCK = 128  # as in GPT-3 and Llama
_VOCABULARY = 32_000


class TransformerBlock(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width)
        self.attention = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in "qkvo")
        self.mlp_norm = nn.RMSNorm(width)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:  # only a module with a `forward` counts as a block
        raise NotImplementedError


class AssumedTransformer(nn.Module):
    """Shaped like Llama. The MLP is as wide as it takes to reach `count`."""

    def __init__(self, count: int) -> None:
        super().__init__()
        depth = round((count / 12 / _WIDTH_A_BLOCK**2) ** (1 / 3))  # a block has about 12 width² parameters
        width = _WIDTH_A_BLOCK * depth
        vocabulary = min(_VOCABULARY, count // (10 * width))
        in_a_block = (count - (2 * vocabulary + 1) * width) / depth
        hidden = round((in_a_block - 4 * width**2 - 2 * width) / (3 * width))
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(TransformerBlock(width, hidden) for _ in range(depth))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.shape = f"{depth} blocks of width {width}, gated MLP of {hidden}, vocabulary of {vocabulary}"
