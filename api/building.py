"""Building a custom-op library with the kernels that some models need."""

import importlib.util
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from opwright.graph.facts import infer_everything
from opwright.models import dtypes, files, loading
from opwright.models.errors import IllegalModelError, InputError
from opwright.models.extensions import EXTENSIONS_DOMAIN
from opwright.models.graphs import all_nodes, attribute_values, describe, element_type
from opwright.models.loading import ModelSource
from opwright.ops import catalog
from opwright.ops.bridge import library
from opwright.ops.bridge.library import Need
from opwright.ops.machine import cuda_availability
from opwright.ops.machine.machines import PLATFORMS
from opwright.ops.machine.variants import Variant
from opwright.ops.record import Binding, Op

_OTHER_RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft", EXTENSIONS_DOMAIN)
_USUAL_CARDS, _KNOWN_CARDS = (80, 90), (80, 86, 87, 89, 90, 100, 103, 120, 121)
_ELF_MAGIC = b"\x7fELF"


@dataclass(frozen=True)
class Library:
    """What `build` wrote."""

    path: Path
    platform: str
    instruction_sets: list[str]
    kernels: list[str]
    warnings: list[str]


def build(
    models: ModelSource | Iterable[ModelSource],
    path: str | os.PathLike[str],
    platform: str | None = None,
    *,
    cuda: bool = False,
    cuda_arch: Iterable[int] = (),
) -> Library:
    """Write an onnxruntime custom-op library that runs these models' kernels without Python.

    Args:
        models: One model or several, usually from `rewrite(..., fuse=True)`.
        path: The library to write.
        platform: "linux-x86_64" or "linux-aarch64"; by default, this machine's.
        cuda: Whether the library is for sessions on CUDAExecutionProvider.
        cuda_arch: Compute capabilities, such as 120; by default 80, 90 and this machine's.
    """
    path, platform = Path(path), platform or library.host_platform()
    if platform not in PLATFORMS:
        raise InputError(f"cannot build for {platform}; the platforms are {', '.join(PLATFORMS)}")
    cards = _cards(cuda, set(cuda_arch))
    is_one = isinstance(models, str | bytes) or not isinstance(models, Iterable)
    needs: list[Need] = []
    warnings: list[str] = []
    for source in [models] if is_one else models:  # type: ignore[union-attr]
        model = loading.load(source)  # type: ignore[arg-type]
        infer_everything(model)
        if cards:
            needs += _for_cuda(model, cards, warnings)
        else:
            needs += _needs(model, all_nodes(model), warnings)
    warnings = list(dict.fromkeys(warnings))
    if not needs:
        reason = "no node has a kernel to build; write the model with `opwright rewrite --fuse`"
        raise InputError("\n".join([reason, *warnings]))
    _write(needs, path, platform)
    kernels = sorted({_label(need) for need in needs})
    instruction_sets = [*PLATFORMS[platform], *(f"sm_{card}" for card in cards)]
    return Library(path, platform, instruction_sets, kernels, warnings)


def _cards(cuda: bool, given: set[int]) -> tuple[int, ...]:
    if given and not cuda:
        raise InputError("--cuda-arch has an effect only with --cuda")
    if not cuda:
        return ()
    if importlib.util.find_spec("triton") is None:
        raise InputError("--cuda needs Triton; install opwright[cuda]")
    if unknown := given - set(_KNOWN_CARDS):
        known = ", ".join(map(str, _KNOWN_CARDS))
        raise InputError(f"cannot build for --cuda-arch {min(unknown)}; give some of {known}")
    here = () if cuda_availability.why_no_gpu() else cuda_availability.cards()
    return tuple(sorted(given or {*_USUAL_CARDS, *here}))


def _write(needs: list[Need], path: Path, platform: str) -> None:
    try:
        files.check_replaceable(path)
        if path.exists():
            with path.open("rb") as file:
                if file.read(len(_ELF_MAGIC)) not in (_ELF_MAGIC, b""):
                    raise InputError(f"{path} exists and is not a library; name another output")
        path.parent.mkdir(parents=True, exist_ok=True)
        # A rename, because a server that has the old library mapped would crash if it changed.
        with files.replacing(path) as scratch:
            library.write(needs, scratch, platform)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def _for_cuda(model: ir.Model, cards: tuple[int, ...], warnings: list[str]) -> Iterator[Need]:
    """A CPU kernel is left out where it would take a node from the GPU."""
    from opwright.ops.cuda.hosts import is_compiled  # imports Triton

    others = []
    for node in all_nodes(model):
        op = catalog.find(node.domain, node.op_type)
        if op and op.cuda and is_compiled(op) and (needs := _node_needs(op, node)):
            yield from needs if op.cpu else ()
            yield from (each._replace(variant=each.variant._replace(cards=cards)) for each in needs)
        elif op and _has_body(model, node):
            lack = "has no compiled CUDA kernel"
            warnings.append(f"{op.qualified_name} {lack}, so it runs its stored decomposition")
        elif op and (op.cuda or op.decompose):
            remedy = "rewrite the model first" if op.decompose else "mark its kernel @compiled"
            raise IllegalModelError(f"a library cannot run {op.qualified_name} on CUDA; {remedy}")
        else:
            others.append(node)
    yield from _needs(model, others, warnings)


def _needs(model: ir.Model, nodes: Iterable[ir.Node], warnings: list[str]) -> Iterator[Need]:
    for node in nodes:
        op, has_body = catalog.find(node.domain, node.op_type), _has_body(model, node)
        if op is None:
            if node.domain and not has_body and not node.domain.startswith(_OTHER_RUNTIME_DOMAINS):
                warnings.append(
                    f"{node.domain}::{node.op_type} is not in the library, because opwright does "
                    "not know it; if it is your own op, name its module with --ops"
                )
        elif op.cpu is not None and (needs := _node_needs(op, node)):
            yield from needs
        else:
            lack = "has no kernel for strings" if op.cpu else "has only a NumPy function"
            if not has_body:
                remedy = "rewrite the model first" if op.decompose else "give it a `cpu` kernel"
                raise IllegalModelError(
                    f"{op.qualified_name} {lack}, so a library cannot run it; {remedy}"
                )
            warnings.append(f"{op.qualified_name} {lack}, so it runs its stored decomposition")


def _has_body(model: ir.Model, node: ir.Node) -> bool:
    return node.op_identifier() in model.functions


def _node_needs(op: Op, node: ir.Node) -> list[Need]:
    try:
        present = tuple(each is not None for each in op.padded(node.inputs))
        known = op.bind([element_type(each) for each in node.inputs])
        if any(attribute.is_ref() for attribute in node.attributes.values()):
            raise ValueError("it takes attributes from a function's caller; rewrite it with --fuse")
        op.check_attributes(attribute_values(node))
        keywords = op.keywords(attribute_values(node), len(node.outputs))
    except ValueError as error:
        raise InputError(f"{describe(node)}: {error}") from error
    return [
        Need(op, node.op_type, binding, Variant.of(op, binding, present, keywords))
        for binding in op.bindings()
        if op.runs_in_session(binding) and _may_run_as(known, binding)
    ]


def _may_run_as(known: Binding, binding: Binding) -> bool:
    """onnxruntime runs a float16 node in float32 if all of its neighbours run so."""
    widened = {
        name: dtypes.FLOAT32 if each == dtypes.FLOAT16 else each for name, each in known.items()
    }
    return any(choice.items() <= binding.items() for choice in (known, widened))


def _label(need: Need) -> str:
    inputs = zip(need.op.inputs, need.variant.inputs, strict=True)
    given = ", ".join(operand.name for operand, (dtype, _) in inputs if dtype is not None)
    types = "".join(f" {dtypes.name_of(dtype)}" for dtype in need.binding.values())
    return f"{need.op.name}({given}){types}{' on CUDA' * bool(need.variant.cards)}"
