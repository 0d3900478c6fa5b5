"""Compiling kernels for machines other than this one.

A process sizes its vectors for one machine, so each machine's built-in kernels are compiled by a
process of its own. A user's kernel may exist only in this process, so it is compiled here.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opwright.models.errors import DefinitionError
from opwright.ops import catalog
from opwright.ops.bridge import kernel_cache
from opwright.ops.bridge.kernel_cache import Compiled
from opwright.ops.machine.machines import Machine, tuned_for
from opwright.ops.machine.variants import Variant
from opwright.ops.record import DOMAIN, Op


def compile_for(
    machines: Collection[Machine], wanted: Collection[tuple[Op, Variant]]
) -> dict[tuple[Op, Variant], list[Compiled]]:
    """Each kernel's code for each of the machines, in their order."""
    built_in = [(op, variant) for op, variant in wanted if kernel_cache.is_built_in(op, variant)]
    compiled = {
        (op, variant): [compile_here(op, variant, machine) for machine in machines]
        for op, variant in wanted
        if (op, variant) not in built_in
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        by_machine = list(pool.map(lambda machine: _built_in_kernels(built_in, machine), machines))
    return compiled | {key: [each[key] for each in by_machine] for key in built_in}


def compile_here(op: Op, variant: Variant, machine: Machine) -> Compiled:
    try:
        compiled = kernel_cache.compiled(op, variant, machine)
    except DefinitionError as error:
        raise DefinitionError(f"{op.name}: {error}") from error
    if not compiled.is_relocatable:
        raise DefinitionError(
            f"{op.name}: its kernel holds an address in this process, such as that of a ctypes "
            "function or of a large global array; pass the data as an input"
        )
    return compiled


def _built_in_kernels(
    wanted: list[tuple[Op, Variant]], machine: Machine
) -> dict[tuple[Op, Variant], Compiled]:
    found = {key: code for key in wanted if (code := kernel_cache.stored(*key, machine))}
    missing = [key for key in wanted if key not in found]
    if not missing:
        return found
    with tempfile.TemporaryDirectory(prefix="opwright-") as folder:
        exchange = Path(folder, "kernels.pickle")
        exchange.write_bytes(pickle.dumps((machine, [(op.name, each) for op, each in missing])))
        command = [sys.executable, "-P", "-m", __name__, str(exchange)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(
                f"compiling for {machine.cpu} ended with status {done.returncode}:\n{done.stderr}"
            )
        return found | dict(zip(missing, pickle.loads(exchange.read_bytes()), strict=True))


def _serve(exchange: Path) -> None:
    """Replace the request in the file with its answer."""
    machine, wanted = pickle.loads(exchange.read_bytes())
    tuned_for(machine)
    ops = {op.name: op for op in catalog.all_ops() if op.domain == DOMAIN}
    answer = [kernel_cache.compiled(ops[name], variant, machine) for name, variant in wanted]
    exchange.write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
