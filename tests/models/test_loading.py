"""Bad files get one message and exit status 2. Odd ones work."""

import os
import pickle
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import opwright
from opwright.models import limits
from opwright.models.errors import InputError
from tests.models.weights import SIZE, assert_runs, status_of, write_model
from tests.support import assert_same, parse, run_stock

SELECT = """g (bool[3] c, int16[3] a) => (int16[3] y) <int16[3] b = {7, 8, 9}> {
    flipped = Not(c)  chosen = Where(flipped, b, a)  y = Identity(chosen) }"""
FEEDS = {"c": np.array([True, False, True]), "a": np.int16([1, 2, 3])}
SELECTED = [np.int16([1, 8, 3])]
HEADER = "g (float[1] x) => (float[1] y)"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refused(capfd, tmp_path):
    def check(cause, *arguments):
        before = set(tmp_path.iterdir())
        assert status_of(*arguments) == 2
        printed, message = capfd.readouterr()
        assert (printed, message.count("\n")) == ("", 1)
        assert message.startswith("error: ")
        assert cause in message
        assert set(tmp_path.iterdir()) == before

    return check


@pytest.fixture
def refused_by_all(refused):
    def check(cause, path):
        refused(cause, "rewrite", path, "-o", "out.onnx")
        refused(cause, "verify", path, path)
        refused(cause, "run", path)
        refused(cause, "check", path)

    return check


def calls(depth, body):
    """Functions f0 to f`depth`, each of whose bodies calls the next."""
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    bodies = [*(body.format(next=f"local.f{level + 1}") for level in range(depth)), "y = Neg(x)"]
    functions = [f"{header} f{level} (x) => (y) {{ {text} }}" for level, text in enumerate(bodies)]
    return parse(f"{HEADER} {{ y = local.f0(x) }} {' '.join(functions)}", domains=["local"])


def nested(depth):
    body = f"y{depth} = Where(c, a, a)"
    for level in reversed(range(depth)):
        body = f"""y{level} = If<then_branch = t () => (int16[1] y{level + 1}) {{ {body} }},
            else_branch = e () => (int16[1] e{level}) {{ e{level} = Identity(a) }}>(c)"""
    return parse(f"g (bool[1] c, int16[1] a) => (int16[1] y0) {{ {body} }}")


def with_short_tensor():
    model = parse(SELECT)
    model.graph.initializer[0].int32_data.pop()
    return model


BAD_BYTES = {
    "empty": b"",
    "cut short": parse(SELECT).SerializeToString()[:60],
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "a web page": b"\n<!DOCTYPE html><html></html>",
    "not UTF-8": parse(SELECT).SerializeToString().replace(b"Where", b"Wh\xffre"),
    "a pickle": pickle.dumps(Trap()),
}
BAD_MODELS = {
    "has a cycle": parse(f"{HEADER} {{ a = Add(x, y)  y = Neg(a) }}"),
    "'ghost', which nothing defines": parse(f"{HEADER} {{ y = Add(x, ghost) }}"),
    "nothing defines the output": parse(f"{HEADER} {{ z = Neg(x) }}"),
    "malformed": parse(f"{HEADER} {{ y = Neg(x)  y = Abs(x) }}"),
    "'f0' is recursive": calls(1, "y = local.f0(x)"),
    "expand to over": calls(40, "t = {next}(x)  y = {next}(t)"),
    "nested over": nested(limits.DEEPEST_NESTING + 1),
    "65 axes": parse(f"g (float{[1] * 65} x) => (y) {{ y = Neg(x) }}"),
    "does not fit its type and its shape": with_short_tensor(),
}


@pytest.mark.parametrize("cause", BAD_BYTES)
def test_files_that_are_no_model(refused_by_all, tmp_path, cause):
    (tmp_path / "model.onnx").write_bytes(BAD_BYTES[cause])
    refused_by_all(cause, "model.onnx")


def test_a_damaged_description(refused, tmp_path):
    model = parse(SELECT)
    model.doc_string = "text"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"text", b"t\xffxt"))
    refused("cannot be stored", "rewrite", "m.onnx", "-o", "out.onnx")


def test_a_missing_file_and_a_folder(refused_by_all):
    refused_by_all("No such file", "absent.onnx")
    refused_by_all("Is a directory", ".")


def test_a_checkpoint_and_an_ort_file(refused_by_all):
    import torch

    torch.save({"weight": Trap()}, "model.pt")
    refused_by_all("PyTorch checkpoint", "model.pt")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "model.ort", 3
    onnxruntime.InferenceSession(parse(f"{HEADER} {{ y = Neg(x) }}").SerializeToString(), options)
    refused_by_all(".ort format", "model.ort")


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_broken_graphs(refused_by_all, tmp_path, cause):
    (tmp_path / "model.onnx").write_bytes(BAD_MODELS[cause].SerializeToString())
    refused_by_all(cause, "model.onnx")


def test_nesting_and_calls_up_to_their_limits_work():
    assert opwright.rewrite(nested(limits.DEEPEST_NESTING), verify=False).report.changes
    assert opwright.rewrite(calls(60, "y = {next}(x)")).report.verification
    with pytest.raises(InputError, match="calls deep"):
        opwright.rewrite(calls(70, "y = {next}(x)"))


def test_bad_data_files(refused_by_all, tmp_path):
    model = write_model(tmp_path / "inner" / "model.onnx", location="weights")
    data, outside = model.with_name("weights"), tmp_path / "outside"
    data.rename(outside)
    refused_by_all("is missing", model)
    data.write_bytes(outside.read_bytes()[:-1])
    refused_by_all("cut short", model)
    data.unlink()
    data.symlink_to(outside)
    refused_by_all("outside the model's folder", model)
    data.unlink()
    data.hardlink_to(outside)
    refused_by_all("hard link", model)
    for location in ("../outside", str(outside)):
        proto = onnx.load(model, load_external_data=False)
        proto.graph.initializer[1].external_data[0].value = location
        model.write_bytes(proto.SerializeToString())
        refused_by_all("outside the model's folder", model)


@pytest.mark.parametrize("folder", ["snapshots/main", "snapshots/main/onnx"])
def test_a_hugging_face_cache_is_read_where_it_lies(tmp_path, monkeypatch, folder):
    model = write_model(tmp_path / "repository" / folder / "m.onnx", all_tensors_to_one_file=False)
    blobs = tmp_path / "repository" / "blobs"
    blobs.mkdir()
    for number, file in enumerate(list(model.parent.iterdir())):
        file.symlink_to(os.path.relpath(file.rename(blobs / str(number)), file.parent))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "no room for a copy"))
    result = opwright.rewrite(model)
    assert result.report.verification
    result.save("out.onnx")
    assert_runs("out.onnx")
    assert status_of("rewrite", model, "-o", model) == 0
    assert_runs(model)
    assert len(list(blobs.iterdir())) == 3


def test_a_link_out_of_a_hugging_face_cache_is_refused(tmp_path, refused_by_all):
    model = write_model(tmp_path / "repository/snapshots/main/m.onnx", location="weights")
    data = model.with_name("weights")
    data.symlink_to(data.rename(tmp_path / "repository" / "token"))
    refused_by_all("outside the model's folder", model)


def test_weights_in_subgraphs_and_constants_stay_on_disk(tmp_path):
    values = np.arange(SIZE, dtype=np.float32)
    model = parse(f"""g (bool c) => (float[{SIZE}] y) {{ k = Constant<value = float {{0}}>()
        y = If<then_branch = t () => (float[{SIZE}] t) {{ t = Add(w, k) }},
               else_branch = e () => (float[{SIZE}] e) {{ e = Neg(k) }}>(c) }}""")
    constant, branch = (node.attribute[0] for node in model.graph.node)
    constant.t.CopyFrom(onnx.numpy_helper.from_array(values, "k"))
    branch.g.initializer.append(onnx.numpy_helper.from_array(values, "w"))
    (tmp_path / "in").mkdir()
    onnx.save(model, "in/m.onnx", save_as_external_data=True, convert_attribute=True)
    np.save("c.npy", True)
    assert status_of("rewrite", "in/m.onnx", "-o", "out/m.onnx") == 0
    assert (tmp_path / "out/m.onnx").stat().st_size < SIZE
    assert status_of("run", "out/m.onnx", "-i", "c.npy", "-o", "y.npy") == 0
    assert_same([np.load("y.npy")], [2 * values])


@pytest.mark.parametrize(
    ("cause", "arrays"),
    [
        ("no input 'z'", {"z": np.ones(1, "f")}),
        ("no value was given", {}),
        ("has shape [1], not [2]", {"x": np.ones(2, "f")}),
        ("would change its values", {"x": np.array([0.1])}),
        ("must be float32", {"x": np.array(["text"])}),
        ("is pickled", {"x": np.array([Trap()])}),
    ],
)
def test_wrong_inputs(refused, cause, arrays):
    onnx.save(parse(f"{HEADER} {{ y = Neg(x) }}"), "m.onnx")
    np.savez("inputs.npz", **arrays)
    refused(cause, "run", "m.onnx", "-i", "inputs.npz")
    refused(cause, "rewrite", "m.onnx", "-o", "out.onnx", "-i", "inputs.npz")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pb"])
@pytest.mark.parametrize("data", [b"", b"PK\x03\x04 cut", pickle.dumps(Trap())], ids=len)
def test_input_files_that_hold_no_tensor(refused, tmp_path, name, data):
    onnx.save(parse(f"{HEADER} {{ y = Neg(x) }}"), "m.onnx")
    (tmp_path / name).write_bytes(data)
    refused("plain tensors", "run", "m.onnx", "-i", name)


def test_an_input_too_large_to_generate(refused):
    onnx.save(parse("g (float[100000, 100000] x) => (float[a, b] y) { y = Neg(x) }"), "m.onnx")
    refused("too large to generate", "run", "m.onnx")


@pytest.mark.parametrize("suffix", [".onnx", ".onnxtxt", ".textproto", ".json", ".ONNX", ""])
def test_formats_and_paths_in_other_scripts(capfd, recwarn, suffix):
    source, output = f"мой 模型{suffix}", f"新 папка/[b]out{suffix}"
    onnx.save(parse(SELECT), source)
    recwarn.clear()
    assert status_of("rewrite", source, "-o", output) == 0
    assert capfd.readouterr().err == ""
    assert UserWarning not in [warning.category for warning in recwarn]
    assert_same(run_stock(onnx.load(output), FEEDS), SELECTED)


@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
def test_text_as_windows_saves_it(refused, tmp_path, suffix):
    onnx.save(parse(SELECT), source := tmp_path / f"m{suffix}")
    text, saved = source.read_text(), tmp_path / f"WINDOWS{suffix.upper()}"
    saved.write_text(text, "utf-8-sig", newline="\r\n")
    assert_same(run_stock(opwright.rewrite(saved), FEEDS), SELECTED)
    source.write_text(text.replace("}", "]", 1))
    refused("line" if suffix != ".textproto" else "not valid textproto", "run", source.name)


def test_a_data_file_in_another_script(tmp_path):
    source = write_model(tmp_path / "模 型" / "вход.onnx")
    assert status_of("rewrite", source, "-o", "вы ход.onnx") == 0
    assert_runs("вы ход.onnx")


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
def test_unsorted_unnamed_nodes_with_odd_values_and_an_initializer_as_input(opset):
    model = parse(SELECT, opset, ir_version=3 if opset == 9 else 10)
    model.graph.input.append(helper.make_tensor_value_info("b", onnx.TensorProto.INT16, [3]))
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = "选 择/#1:0"
    model.graph.node.reverse()
    result = opwright.rewrite(model)
    assert result.report.verification
    assert_same(run_stock(result, FEEDS), SELECTED)


@pytest.mark.parametrize("opset", [7, 8])
def test_the_oldest_opsets(opset):
    result = opwright.rewrite(parse(f"{HEADER} {{ y = Neg(x) }}", opset, ir_version=3), fuse=True)
    assert result.report.opset == opset
    assert_same(run_stock(result, {"x": np.float32([2])}), [np.float32([-2])])


def test_a_target_file_saved_on_windows(tmp_path):
    from opwright.rewrites.targets import adapter

    text = adapter.tables()["cuda"].read_text("utf-8")
    (tmp_path / "MINE.TOML").write_text(text, "utf-8-sig", newline="\r\n")
    assert_same(run_stock(opwright.rewrite(parse(SELECT), "MINE.TOML"), FEEDS), SELECTED)


@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
def test_text_that_is_nested_without_end(refused, tmp_path, suffix):
    opening = {
        ".onnxtxt": "g () => (y) { y = If<then_branch = ",
        ".textproto": "g { node { attribute { ",
        ".json": '{"graph": [',
    }
    start = "graph { node { attribute { " if suffix == ".textproto" else ""
    (tmp_path / f"m{suffix}").write_text(start + opening[suffix] * 100_000)
    refused("nested too deep", "run", f"m{suffix}")
