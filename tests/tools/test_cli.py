import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import opwright
from tests.support import CASES, assert_same, cli, data_sets, op_types, parse, python, run_stock

FILL = CASES / "exports/torch_aten_masked_fill_neginf"
SPLIT = CASES / "exports/torch_aten_tensor_split_sections_uneven_dynamic"


@pytest.fixture
def subtract(tmp_path):
    model = parse("g (float[n] a, float[n] b) => (float[n] file) { file = Sub(a, b) }")
    onnx.save(model, tmp_path / "subtract.onnx")
    return tmp_path / "subtract.onnx"


def test_rewrite_verify_and_run(tmp_path):
    output = tmp_path / "new folder" / "größe [bold].onnx"
    done = cli("rewrite", FILL / "model.onnx", "-o", output)
    assert (done.returncode, done.stderr) == (0, "")
    for text in ("aten-masked-fill", "Verified on", str(output)):
        assert text in done.stdout
    feeds, expected = next(data_sets(FILL))
    assert_same(run_stock(output, feeds), expected)

    assert cli("verify", FILL / "model.onnx", output, "--shape", "x=3,5").returncode == 0
    saved = tmp_path / "out.npy"
    assert cli("run", output, "--inputs", FILL / "test_data_set_0", "-o", saved).returncode == 0
    assert_same([np.load(saved)], expected)


def test_json_and_several_outputs(tmp_path):
    fused = tmp_path / "fused.onnx"
    done = cli("rewrite", SPLIT / "model.onnx", "-o", fused, "--fuse", "--json")
    report = json.loads(done.stdout)
    assert (report["target"], report["verification"]["status"]) == ("cpu", "verified")
    assert op_types(fused) == ["TensorSplit"]
    source = SPLIT / "test_data_set_0/input_0.pb"
    written = json.loads(cli("run", fused, "-i", source, "-o", tmp_path / "y.pb", "--json").stdout)
    pieces = [numpy_helper.to_array(onnx.load_tensor(path)) for path in written["files"]]
    assert_same(pieces, next(data_sets(SPLIT))[1])


def test_without_verification_nothing_is_called_verified(tmp_path):
    done = cli("rewrite", FILL / "model.onnx", "-o", tmp_path / "out.onnx", "--no-verify")
    assert done.returncode == 0
    assert "verified" not in done.stdout.lower()


def test_inputs_by_name_by_order_and_from_an_archive(subtract, tmp_path):
    np.save(tmp_path / "five.npy", np.array([5.0]))  # float64, but exactly a float32
    np.save(tmp_path / "two.npy", np.float32([2]))
    np.savez(tmp_path / "both.npz", b=np.float32([2]), a=np.float32([5]))
    for sources in (["five.npy", "two.npy"], ["b=two.npy", "five.npy"], ["both.npz"]):
        flags = [part for source in sources for part in ("--inputs", source)]
        assert cli("run", subtract, *flags, "-o", "out.npz", cwd=tmp_path).returncode == 0
        assert_same([np.load(tmp_path / "out.npz")["file"]], [np.float32([3])])


def test_bfloat16_passes_through_numpy_files(tmp_path):
    model = parse("g (bfloat16[n] x) => (bfloat16[n] y) { y = Identity(x) }")
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.array([1.5, -np.inf], ml_dtypes.bfloat16))
    assert cli("run", "m.onnx", "-i", "x.npy", "-o", "y.npy", cwd=tmp_path).returncode == 0
    assert_same([np.load(tmp_path / "y.npy")], [np.float32([1.5, -np.inf])])


def test_a_difference_exits_with_1(subtract, tmp_path):
    other = parse("g (float[n] a, float[n] b) => (float[n] file) { file = Sub(b, a) }")
    onnx.save(other, tmp_path / "other.onnx")
    done = cli("verify", subtract, tmp_path / "other.onnx", cwd=tmp_path)
    assert done.returncode == 1
    assert "values differ" in done.stdout


def test_a_model_that_cannot_be_mended_exits_with_1_and_writes_nothing(tmp_path):
    model = parse("g (float[1] x) => (float[1] y) { y = vendor.Odd(x) }", domains=["vendor"])
    model.graph.node[0].name = "\x1b[2Jname"
    onnx.save(model, tmp_path / "in.onnx")
    done = cli("rewrite", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx")
    assert done.returncode == 1
    assert "vendor::Odd" in done.stderr
    assert "\x1b" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]


def test_bad_input_exits_with_2_and_one_message(tmp_path):
    done = cli("run", tmp_path / "absent.onnx", "--json")
    assert done.returncode == 2
    assert done.stderr == f"error: {json.loads(done.stdout)['error']}\n"
    assert "No such file" in done.stderr


def test_bench_shows_the_time_by_op_with_and_without_the_kernels(tmp_path):
    opwright.rewrite(FILL / "model.onnx", fuse=True).save(fused := tmp_path / "fused.onnx")
    stock, ours = json.loads(cli("bench", fused, "--profile", "--json").stdout)["timings"]
    assert [(each["op"], each["nodes"]) for each in ours["profile"]] == [("MaskedFill", 1)]
    assert "Where" in [each["op"] for each in stock["profile"]]


def test_bench_times_a_fused_model_both_ways(tmp_path):
    fused = tmp_path / "fused.onnx"
    cli("rewrite", FILL / "model.onnx", "-o", fused, "--fuse", "--no-verify")
    report = json.loads(cli("bench", FILL / "model.onnx", fused, "--json").stdout)
    assert [row["runtime"] for row in report["timings"]] == ["onnxruntime", "opwright"]
    assert "ATen" in report["refusals"][0]


def test_help_imports_nothing_heavy():
    script = """import sys; from opwright.tools import cli; cli.application()
print({"numpy", "onnx", "onnxruntime", "numba"} & set(sys.modules))"""
    assert python(script).stdout == "set()\n"


def test_a_classifier_whose_output_is_a_sequence_of_maps(tmp_path):
    model = parse(
        """g (float[n, 2] x) => (seq(map(int64, float)) chances) {
        p = Softmax(x)  chances = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 9]>(p) }""",
        domains=["ai.onnx.ml"],
    )
    onnx.save(model, tmp_path / "in.onnx")
    np.save(tmp_path / "x.npy", np.zeros((1, 2), np.float32))
    done = cli("rewrite", "in.onnx", "-o", "out.onnx", "--opset", "11", cwd=tmp_path)
    assert "Verified" in done.stdout
    assert onnx.load(tmp_path / "out.onnx").graph.output == model.graph.output
    assert cli("run", "out.onnx", "-i", "x.npy", "-o", "y.npz", cwd=tmp_path).returncode == 0
    saved = {name: array.tolist() for name, array in np.load(tmp_path / "y.npz").items()}
    assert saved == {"chances[0].keys": [4, 9], "chances[0].values": [0.5, 0.5]}


def test_an_absent_output_and_one_of_four_bits(tmp_path):
    for text, expected in (
        ("(float[3] x) => (optional(float[3]) y) { y = Optional<type = float[3]>() }", {}),
        ("(float[3] x) => (int4[3] y) { y = Cast<to = 22>(x) }", {"y": [1, -2, 7]}),
    ):
        onnx.save(parse(f"g {text}", opset=21), tmp_path / "in.onnx")
        np.save(tmp_path / "x.npy", np.float32([1, -2, 7]))
        assert cli("run", "in.onnx", "-i", "x.npy", "-o", "y.npz", cwd=tmp_path).returncode == 0
        assert {name: y.tolist() for name, y in np.load(tmp_path / "y.npz").items()} == expected
