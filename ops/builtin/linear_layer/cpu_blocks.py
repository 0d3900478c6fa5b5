"""How a product is cut into tasks, and each task's weights into blocks."""

from typing import NamedTuple

from opwright.ops.kernel import jit
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.tiles import HEIGHT

# Columns come in panels of this width: two cache lines of float32. Stored Linear nodes rely on it.
PANEL_WIDTH = 32

# With few rows, the time goes into fetching weights. Blocks are then wide and shallow, so that
# they are long runs in memory and fit the first cache. With many, they are deep, so that a tile's
# sums seldom leave the registers, and they fit the second cache beside the next block.
FEW_ROWS = 64
_MOST_PANELS_FOR_FEW_ROWS, _MOST_DEPTH_FOR_FEW_ROWS = 8, 64
_MOST_PANELS, _MOST_DEPTH = 4, 512
_MOST_ROWS = 512
_FEWEST_PANELS = 3
TASKS_WANTED = 16
# So that two or four threads finish together.
TASK_MULTIPLE = 4
# Waking another thread costs about as much as this many multiplications.
_SMALLEST_SHARED_WORK = 1 << 18


class Plan(NamedTuple):
    rows: int
    depth: int
    columns: int
    task_rows: int
    across: int
    """How many tasks share the columns."""
    tasks: int
    block_depth: int


class Block(NamedTuple):
    """A part of the weights."""

    top: int
    depth: int
    column: int
    panels: int


@jit_inline
def ceiling(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


@jit
def plan_product(rows: int, depth: int, columns: int) -> Plan:
    has_few_rows, panels = rows <= FEW_ROWS, ceiling(columns, PANEL_WIDTH)
    down = ceiling(rows, _MOST_ROWS)
    across = ceiling(panels, _MOST_PANELS_FOR_FEW_ROWS if has_few_rows else _MOST_PANELS)
    if max(rows, HEIGHT) * depth * panels * PANEL_WIDTH >= _SMALLEST_SHARED_WORK:
        across = max(across, min(ceiling(TASKS_WANTED, down), panels // _FEWEST_PANELS))
        across = min(ceiling(across, TASK_MULTIPLE) * TASK_MULTIPLE, panels)
        if across < TASK_MULTIPLE:
            down = min(ceiling(down, TASK_MULTIPLE) * TASK_MULTIPLE, ceiling(rows, HEIGHT))
    task_rows = ceiling(rows, down * HEIGHT) * HEIGHT
    blocks = ceiling(depth, _MOST_DEPTH_FOR_FEW_ROWS if has_few_rows else _MOST_DEPTH)
    # Even, because int16 is multiplied in pairs.
    block_depth = max(ceiling(depth, 2 * max(blocks, 1)), 1) * 2
    tasks = ceiling(rows, task_rows) * across
    return Plan(rows, depth, columns, task_rows, across, tasks, block_depth)


@jit
def plan_for_one_thread(rows: int, depth: int, columns: int) -> Plan:
    """For weights that are in panels already. Each tile goes down the whole depth."""
    panels = min(max(_MOST_PANELS * _MOST_DEPTH // (2 * depth), 1), _MOST_PANELS)
    across = ceiling(columns, panels * PANEL_WIDTH)
    return Plan(rows, depth, columns, ceiling(rows, HEIGHT) * HEIGHT, across, across, depth)


@jit_inline
def block_of(plan: Plan, task: int, top: int) -> Block:
    """Past the last task, it is empty."""
    panels, place = ceiling(plan.columns, PANEL_WIDTH), task % plan.across
    first, last = place * panels // plan.across, (place + 1) * panels // plan.across
    depth = min(plan.block_depth, plan.depth - top) if task < plan.tasks else 0
    return Block(top, depth, first * PANEL_WIDTH, last - first)


@jit_inline
def block_after(plan: Plan, task: int, block: Block) -> Block:
    """onnxruntime gives each thread a run of consecutive tasks, as far as it can."""
    top = block.top + block.depth
    is_last = top == plan.depth
    return block_of(plan, task + is_last, 0 if is_last else top)
