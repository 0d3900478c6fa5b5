"""From scores to weights on a GPU: what the two masked kernels share."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def logits_of(masking, scores, is_masked, bias, HAS_MASK: tl.constexpr, HAS_BIAS: tl.constexpr):
    logits = scores * masking.scale
    if HAS_MASK and HAS_BIAS:
        logits = tl.where(is_masked & masking.replaces_score, masking.score_fill, logits)
        logits += tl.where(is_masked & masking.replaces_bias, masking.bias_fill, bias)
    elif HAS_MASK:
        filled = tl.where(masking.replaces_score, masking.score_fill, logits + masking.bias_fill)
        logits = tl.where(is_masked, filled, logits)
    elif HAS_BIAS:
        logits += bias
    return logits


@triton.jit
def weights_of(values, peak, scale=1.0):
    """`exp((values - peak) * scale)`, but 0 throughout a row that is all -inf."""
    return tl.exp2((values - tl.where(peak == -float("inf"), 0.0, peak)) * (scale * _LOG2_E))


@triton.jit
def accumulate(logits, peak, total, scale=1.0):
    """One step of a running softmax: the weights, the factor for earlier ones, and the state."""
    higher = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
    weights, factor = weights_of(logits, higher, scale), weights_of(peak, higher, scale)
    return weights, factor, higher, total * factor + tl.sum(weights, 1, keep_dims=True)


@triton.jit
def gives_zeros(masking, total):
    is_nan = total != total
    return ((total == 0) & masking.zeroes_masked_rows) | (is_nan & masking.zeroes_nan_rows)
