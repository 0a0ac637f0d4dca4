"""Models of other shapes than the GPT's. Like it, each takes a batch and returns its loss."""

from torch import Tensor, nn
from torch.nn import functional as F

IMAGE_SHAPE = (3, 32, 32)
TINY_WIDTH = 16
_CLASSES = 10
_LAYERS_PER_BLOCK = 50


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class ConvNet(nn.Module):
    """ResNet-18 for small images, with BatchNorm."""

    def __init__(self) -> None:
        super().__init__()
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem = _convolution(IMAGE_SHAPE[0], widths[0], 3, 1)
        self.blocks = nn.Sequential(*map(Residual, widths, widths[1:]))
        self.head = nn.Linear(widths[-1], _CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        labels = images[:, 0, :_CLASSES].sum(-1).argmax(-1)  # the brightest of the first rows
        features = self.blocks(self.stem(images.to(self.head.weight.dtype)).relu()).mean((2, 3))
        return F.cross_entropy(self.head(features).float(), labels)


class TinyBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(TINY_WIDTH, TINY_WIDTH) for _ in range(_LAYERS_PER_BLOCK))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x.add(layer(x), alpha=0.01)
        return x


class TinyTensors(nn.Module):
    """Next to no arithmetic, so that the cost of each tensor shows, as it would on a fast GPU."""

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(TinyBlock() for _ in range(-(-tensors // (2 * _LAYERS_PER_BLOCK)))))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(next(self.parameters()).dtype)
        return F.mse_loss(self.blocks(x).float(), x.flip(-1).float())


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )
