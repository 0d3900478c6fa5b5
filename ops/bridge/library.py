"""Linking kernels, their table and the shim into a custom-op library that needs no Python."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from opwright.models.errors import DefinitionError, InputError
from opwright.models.providers import CPU_PROVIDER, CUDA_PROVIDER
from opwright.ops.bridge import cross_compiling, table, words
from opwright.ops.bridge.kernel_cache import Compiled
from opwright.ops.machine.machines import PLATFORMS
from opwright.ops.machine.variants import Variant
from opwright.ops.record import Binding, Op

_SHIM = Path(__file__).with_name("shim.c")
# With nothing else exported, two libraries in one process cannot call into each other.
_EXPORTS = "{ global: RegisterCustomOps; local: *; };"
_OPTIONS = (
    *("-shared", "-fPIC", "-O2", "-static-libgcc", "-Wl,--as-needed"),
    "-Wl,-z,defs",  # a missing function is an error now, and not on the server
    "-Wl,-z,nodelete",  # onnxruntime may hold the ops' descriptions after it closes the library
    "-Wl,-z,noexecstack",
)
_REBUILD = "run `opwright build` again, with --cuda"

_Code: TypeAlias = Mapping[tuple[Op, Variant], Sequence[Compiled]]


class Need(NamedTuple):
    """A kernel that some node needs."""

    op: Op
    name: str
    """The name by which the node calls the op."""
    binding: Binding
    variant: Variant


def host_platform() -> str:
    return sysconfig.get_platform()


def write(needs: Sequence[Need], path: Path, platform: str) -> None:
    compiler, machines = _c_compiler(platform), list(PLATFORMS[platform].values())
    wanted = dict.fromkeys((need.op, need.variant) for need in needs)
    code = cross_compiling.compile_for(machines, [each for each in wanted if not each[1].cards])
    for op, variant in (each for each in wanted if each[1].cards):
        # A host function has no loop that wider instructions would speed up.
        code[op, variant] = [cross_compiling.compile_here(op, variant, machines[0])] * len(machines)
    objects = {each.symbol: each.code for compiled in code.values() for each in compiled}
    with tempfile.TemporaryDirectory(prefix="opwright-") as name:
        folder = Path(name)
        (folder / "table.c").write_text(words.as_c_source(table.VARIABLE, _table(needs, code)))
        (folder / "exports").write_text(_EXPORTS)
        for symbol, contents in objects.items():
            (folder / f"{symbol}.o").write_bytes(contents)
        inputs = [str(_SHIM), "table.c", *(f"{symbol}.o" for symbol in objects), "-lm", "-ldl"]
        command = [*compiler, *_OPTIONS, "-Wl,--version-script=exports", *inputs, "-o", "library"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise _link_error(compiler[0], platform, done.stderr.strip())
        shutil.copy(folder / "library", path)


def _c_compiler(platform: str) -> list[str]:
    processor = platform.partition("-")[2]
    usual = "cc" if platform == host_platform() else f"{processor}-linux-gnu-gcc"
    program, *options = shlex.split(os.environ.get("CC", "")) or [usual]
    if (found := shutil.which(program)) is None:
        package = "gcc" if usual == "cc" else f"gcc-{processor.replace('_', '-')}-linux-gnu"
        raise InputError(
            f"linking a library for {platform} takes a C compiler, and {program} was not found; "
            f"install one (on Debian, {package}), or name yours in the variable CC"
        )
    return [str(Path(found).absolute()), *options]


def _link_error(compiler: str, platform: str, output: str) -> Exception:
    if "undefined" in output:
        return DefinitionError(f"a kernel calls something outside the C library:\n{output}")
    return InputError(f"{compiler} could not link a library for {platform}:\n{output}")


def _table(needs: Sequence[Need], code: _Code) -> list[table.DomainRecord]:
    groups: dict[tuple[Op, str], list[Need]] = {}
    for need in needs:
        provider = CUDA_PROVIDER if need.variant.cards else CPU_PROVIDER
        groups.setdefault((need.op, provider), []).append(need)
    domains: dict[str, list[table.OpRecord]] = {}
    for (op, provider), group in groups.items():
        refusal = None if (op, CUDA_PROVIDER) in groups else table.refusal_on_cuda(op, _REBUILD)
        domains.setdefault(op.domain, []).append(_op(op, provider, group, code, refusal))
    return [table.describe_domain(*each) for each in domains.items()]


def _op(
    op: Op, provider: str, needs: Sequence[Need], code: _Code, if_on_cuda: str | None
) -> table.OpRecord:
    on_host: Collection[str] = ()
    if provider == CUDA_PROVIDER:
        from opwright.ops.cuda.hosts import host_inputs  # imports Triton

        on_host = host_inputs(op)

    def signature(binding: Binding) -> table.SignatureRecord:
        variants = dict.fromkeys(need.variant for need in needs if need.binding == binding)
        kernels = [_kernel(variant, code[op, variant]) for variant in variants]
        return table.describe_signature(op, binding, kernels, host_inputs=on_host)

    # Only the names in use, so that a node with any other name runs its stored body.
    names = sorted({need.name for need in needs})
    return table.describe_op(op, names, provider, signature, if_on_cuda=if_on_cuda)


def _kernel(variant: Variant, code: Iterable[Compiled]) -> table.KernelRecord:
    return table.KernelRecord(
        "".join("0" if dtype is None else "1" for dtype, _ in variant.inputs),
        [text for kind, text in variant.attributes if kind == "str"],
        [words.Symbol(each.symbol) for each in code],
    )
