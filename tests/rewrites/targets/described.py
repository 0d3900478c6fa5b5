"""Targets made for one test."""

import onnx


def npu(folder, without=(), header="", **entries):
    """A TOML file for a target that runs every standard op, but for these exceptions."""
    ops = {each.name: "true" for each in onnx.defs.get_all_schemas() if not each.domain}
    lines = [f"{op} = {entry}" for op, entry in (ops | entries).items() if op not in without]
    path = folder / "npu.toml"
    path.write_text("\n".join(["format = 1", header, "[ops]", *lines]))
    return path
