"""What torch implements for CUDA alone: SyncBatchNorm's, recurrent cells and integer histograms."""

import torch


def _other_dims(x):
    return [0, *range(2, x.ndim)]


def _by_channel(values, x):
    return values.view(1, -1, *[1] * (x.ndim - 2))


def _widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(_widened(x), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    counts = counts.to(means.dtype).view(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = torch.where(counts > 0, (invstds**-2 - eps + (means - mean) ** 2) * counts, 0).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((squares / (total - 1)).to(running_var.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    result = (x - _by_channel(mean, x)) * _by_channel(scale, x)
    return (result if bias is None else result + _by_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *_needed):
    total = _widened(grad).sum(_other_dims(x))
    centered = (grad * (x - _by_channel(mean, x))).sum(_other_dims(x))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centered, (centered * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(grad, x, mean, invstd, weight, total, centered, counts):
    count = counts.sum()
    along_input = (x - _by_channel(mean, x)) * _by_channel(invstd**2 * centered / count, x)
    scale = invstd if weight is None else invstd * weight
    return ((grad - _by_channel(total / count, x) - along_input) * _by_channel(scale, x)).to(x.dtype)


def histc(x, *args):
    return torch.histc(x.double(), *args).to(x.dtype)


def _thnn_fused_lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _thnn_fused_gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, keep, new = from_input.chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = from_hidden.chunk(3, 1)
    candidate = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return candidate + (keep + hidden_keep).sigmoid() * (hidden - candidate), from_input


KERNELS = {
    function.__name__: function
    for function in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
        histc,
    )
}
"""They compute on host tensors."""
DIFFERENTIABLE = {function.__name__: function for function in (_thnn_fused_lstm_cell, _thnn_fused_gru_cell)}
"""They compute on device tensors, with operators that autograd knows."""
