"""Every op that this process knows: the built-in ones, installed plug-ins and the user's."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from opwright.models.errors import InputError, OpwrightError
from opwright.ops.body_names import without_number
from opwright.ops.record import DOMAIN, Op

ENTRY_POINT_GROUP = "opwright.ops"

_ops: dict[tuple[str, str], Op] = {}


def add(op: Op) -> None:
    if op.domain == DOMAIN and not op.reference.__module__.startswith(f"{__package__}."):
        _import_built_in_ops()  # so that a clash is the newcomer's fault
    earlier = _ops.get((op.domain, op.name), op)
    # A notebook's cell or a reloaded module may define its own op again.
    if earlier.reference.__module__ != op.reference.__module__:
        raise ValueError(f"{earlier.reference.__module__} already defines it in {op.domain!r}")
    _ops[op.domain, op.name] = op


def all_ops() -> list[Op]:
    _discover()
    return list(_ops.values())


def find(domain: str, name: str) -> Op | None:
    """The op that a node calls, by the op's own name or by that of a stored body."""
    _discover()
    return _ops.get((domain, without_number(name))) if domain else None


def _import_built_in_ops() -> None:
    for definition in sorted(Path(__file__).parent.glob("builtin/*/definition.py")):
        importlib.import_module(f"{__package__}.builtin.{definition.parent.name}.definition")


@functools.cache
def _discover() -> None:
    _import_built_in_ops()
    load_plug_ins(ENTRY_POINT_GROUP)


def load_plug_ins(group: str) -> None:
    for entry_point in importlib.metadata.entry_points(group=group):
        with _explaining_failure(f"the plug-in {entry_point.name}"):
            entry_point.load()


@contextlib.contextmanager
def _explaining_failure(source: str) -> Iterator[None]:
    try:
        yield
    except OpwrightError:
        raise
    except Exception as error:  # the user's code may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            f" ({each.filename}, line {each.lineno})" for each in frames if each.name == "<module>"
        ]
        raise InputError(f"cannot load ops from {source}: {error!r}{''.join(lines[:1])}") from error


def load_module(name: str) -> None:
    """Import a user's ops and rules, from a Python file or from a module's name."""
    _discover()
    path = Path(name)
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise InputError(f"cannot load ops from {name}: there is no such file")
    # As `python FILE` and `python -m MODULE` do, so that the module can import its neighbours.
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    with _explaining_failure(name):
        spec = importlib.util.spec_from_file_location(path.stem, path) if is_file else None
        if spec is None or spec.loader is None:
            importlib.import_module(name)
        else:
            module = importlib.util.module_from_spec(spec)
            sys.modules.setdefault(spec.name, module)
            spec.loader.exec_module(module)
