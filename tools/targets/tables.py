"""`make table`: write the table of one built-in target again."""

import importlib.resources
import json
import re
from pathlib import Path
from typing import Annotated, Any

import onnxruntime
import typer

from opwright.graph import schemas
from opwright.models.errors import InputError
from opwright.rewrites import targets
from opwright.rewrites.targets import onnxruntime_cpu, table_files
from opwright.tools.targets import probing, published
from opwright.tools.targets.runtimes import RUNTIMES
from opwright.tools.targets.templates import templates

# Its table gives none.
_COREML_TYPES = ["bool", "float16", "float32", "int32", "int64"]
# From usability_checker.py, which onnxruntime ships beside the table.
_COREML_HIGHEST_RANK = 5


def _provider(description: str, ops: dict[str, Any]) -> dict[str, Any]:
    """What every provider of onnxruntime has in common."""
    return {
        "description": description,
        "opsets": [1, onnxruntime_cpu.newest_opset()],
        "ir_version": onnxruntime_cpu.newest_ir_version(),
        "folds_constants": True,
        "expands_functions": True,
        "ops": ops,
    }


def _table(name: str, source: Path | None) -> dict[str, Any]:
    host = f"onnxruntime {onnxruntime.__version__}"
    if name == "openvino":
        return {
            "description": f"the CPU back end of {RUNTIMES[name].version}, probed by running it",
            "opsets": [1, schemas.NEWEST_OPSET],
            "folds_constants": True,
            "ops": probing.probe(name, templates(with_onnxruntime_ops=False)),
        }
    if name == "webgpu":
        description = f"{RUNTIMES[name].version} in {host}, probed by running it"
        return _provider(description, probing.probe(name, templates(with_onnxruntime_ops=True)))
    if name == "cuda":
        description = f"the CUDA provider of {host}, from its registry; not run"
        return _provider(description, published.cuda_ops())
    if name == "coreml":
        page = "tools/mobile_helpers/coreml_supported_mlprogram_ops.md"
        markdown = (importlib.resources.files(onnxruntime) / page).read_text("utf-8")
        description = f"the Core ML provider of {host} (ML Program), from its op table; not run"
        limits = {"types": _COREML_TYPES, "highest_rank": _COREML_HIGHEST_RANK}
        return _provider(description, published.coreml_ops(markdown)) | limits
    if name != "tensorrt" or source is None:
        raise InputError("give coreml, cuda, openvino, webgpu, or tensorrt and its operators.md")
    release, opsets = published.tensorrt_release(markdown := source.read_text("utf-8"))
    return {
        "description": f"{release}, from its op table; not run",
        "opsets": opsets,
        "folds_constants": True,
        "ops": published.tensorrt_ops(markdown),
    }


def _toml(value: Any) -> str:
    """On one line, so that a change to an op is a change to one line."""
    if isinstance(value, dict):
        return "{ " + ", ".join(_entry(*pair) for pair in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value)


def _entry(key: str, value: Any) -> str:
    spelled = key if re.fullmatch(r"\w+", key) else json.dumps(key)
    return f"{spelled} = {_toml(value)}"


def main(
    name: str,
    source: Annotated[Path | None, typer.Argument(help="TensorRT's docs/operators.md.")] = None,
) -> None:
    try:
        table = {"format": table_files.FORMAT, **_table(name, source)}
    except InputError as error:
        raise typer.BadParameter(str(error)) from error
    ops: Any = table.pop("ops")
    lines = [
        f"# Written by `make table TARGET={name}`.",
        *(_entry(*pair) for pair in table.items()),
        "\n[ops]",
        *(_entry(*pair) for pair in ops.items()),
    ]
    path = targets.TABLES / f"{name}.toml"
    path.write_text("\n".join([*lines, ""]))
    print(f"Wrote {len(table_files.read_table(path).kernels)} ops to {path}.")


if __name__ == "__main__":
    typer.run(main)
