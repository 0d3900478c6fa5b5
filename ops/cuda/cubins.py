"""The machine code of each launch in a compiled host function, stored inside that function."""

import itertools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum

import numpy as np
from llvmlite import ir

from opwright.ops.cuda import compilation
from opwright.ops.cuda.compilation import Variant

MOST_DEVICES = 64
_DECLARATION = re.compile(r'^(@"?opwright\.cubins\.(\d+)"?) = external .*$', re.MULTILINE)
_launches: list[tuple[Variant, ...]] = []


class Record(IntEnum):
    """A table is the number of cards, then these words for each form and card, then the bytes."""

    CAPABILITY = 0
    CUBIN = 1
    """This and the name are offsets from the start of the table."""
    NAME = 2
    THREADS = 3
    SHARED_BYTES = 4
    FUNCTIONS = 5
    """A handle for each device, once the cubin is loaded there."""
    WORDS = FUNCTIONS + MOST_DEVICES


def declare_table(module: ir.Module, forms: tuple[Variant, ...]) -> ir.GlobalVariable:
    """Numba keeps what it has compiled, whatever the cards are, so `with_cubins` fills this in."""
    if forms not in _launches:
        _launches.append(forms)
    name = f"opwright.cubins.{_launches.index(forms)}"
    return module.globals.get(name) or ir.GlobalVariable(module, ir.IntType(8), name)


def with_cubins(llvm_source: str, cards: Sequence[int]) -> str:
    """Define the tables that the source declares, for these compute capabilities."""
    launches = [_launches[int(number)] for _, number in _DECLARATION.findall(llvm_source)]
    wanted = list(itertools.product(itertools.chain(*launches), cards))
    with ThreadPoolExecutor() as pool:  # Triton's passes and ptxas run without the GIL
        cubins = dict(
            zip(wanted, pool.map(lambda each: compilation.compile_for(*each), wanted), strict=True)
        )

    def definition(match: re.Match[str]) -> str:
        pairs = itertools.product(_launches[int(match[2])], cards)
        table = _table([cubins[pair] for pair in pairs], len(cards))
        constant = ir.Constant(ir.ArrayType(ir.IntType(8), len(table)), table)
        return f"{match[1]} = global {constant}, align 16"

    return _DECLARATION.sub(definition, llvm_source)


def _table(cubins: list[compilation.Cubin], card_count: int) -> bytearray:
    words = np.zeros(1 + len(cubins) * Record.WORDS, np.int64)
    words[0], table = card_count, bytearray(words.nbytes)

    def append(data: bytes) -> int:
        table.extend(bytes(-len(table) % 16))
        table.extend(data)
        return len(table) - len(data)

    for record, cubin in zip(words[1:].reshape(-1, Record.WORDS), cubins, strict=True):
        places = append(cubin.code), append(cubin.name.encode() + b"\0")
        record[: Record.FUNCTIONS] = cubin.capability, *places, cubin.threads, cubin.shared_bytes
    table[: words.nbytes] = words.tobytes()
    return table
