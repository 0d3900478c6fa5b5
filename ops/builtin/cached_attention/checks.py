"""What CachedAttention asks of its inputs. The reference and the kernel both call these."""

from typing import Any

from opwright.ops.shapes import require


def check_tokens(query: Any, past: Any, heads: int, kv_heads: int, is_packed: bool) -> None:
    """Here and below, a tensor's name stands for its shape."""
    require(len(query) == 3, "query must have rank 3, not {}", len(query))
    require(len(past) == 4, "the cache must have rank 4, not {}", len(past))
    fits = heads > 0 and kv_heads > 0 and heads % kv_heads == 0
    require(fits, "{} heads cannot share {} key or value heads", heads, kv_heads)
    count = heads + 2 * kv_heads if is_packed else heads
    fits = query[2] > 0 and query[2] % count == 0
    require(fits, "{} features do not divide into {} heads", query[2], count)


def check_new(new: Any, batch: int, tokens: int, width: int) -> None:
    fits = len(new) == 3 and new[0] == batch and new[1] == tokens and new[2] == width
    require(fits, "key and value must have the shape [{}, {}, {}]", batch, tokens, width)


def check_past(past: Any, batch: int, heads: int, rows: int, size: int) -> None:
    fits = len(past) == 4 and past[0] == batch and past[1] == heads
    fits = fits and past[2] == rows and past[3] == size
    require(fits, "the cache must have the shape [{}, {}, {}, {}]", batch, heads, rows, size)


def check_counts(last_count: int, total_count: int, batch: int) -> None:
    require(last_count == batch, "last has {} elements for a batch of {}", last_count, batch)
    require(total_count == 1, "total must have one element, not {}", total_count)


def first_position(length: int, total: int, tokens: int, past_rows: int) -> int:
    """Where the new tokens of a sequence go, given its length with them."""
    require(0 < length <= total, "a sequence has {} tokens, but the total is {}", length, total)
    require(tokens <= total, "there are {} new tokens, but the total is {}", tokens, total)
    first = 0 if total == tokens else length - tokens
    fits = 0 <= first <= past_rows
    require(fits, "a sequence has {} earlier tokens, but the cache has {} rows", first, past_rows)
    return first


def check_tables(cos: Any, sin: Any, size: int, positions: int) -> None:
    fits = len(cos) == 2 and len(sin) == 2 and cos[0] == sin[0] and cos[1] == sin[1]
    require(fits, "cos and sin must have one shape, of rank 2")
    require(0 < 2 * cos[1] <= size, "cannot turn {} pairs of a head of {}", cos[1], size)
    require(positions <= cos[0], "cos and sin have {} rows for {} positions", cos[0], positions)


def check_masking(shape: Any, scores: tuple[int, int, int, int]) -> None:
    require(len(shape) <= 4, "mask and bias may have rank 4 at most, not {}", len(shape))
    for axis in range(len(shape)):
        size, wanted = shape[axis], scores[4 - len(shape) + axis]
        require(size in (1, wanted), "size {} does not broadcast to {}", size, wanted)
