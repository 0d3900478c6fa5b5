"""Built libraries in a C++ program, here and under emulation: `make test-library`."""

import re
import subprocess

import numpy as np
import onnx
import pytest

import opwright
from opwright.graph.sample_models import sample_model
from opwright.ops import catalog
from opwright.tools.benchmarks import pretrained
from opwright.tools.benchmarks.host import Host, compile_host
from tests.hosts.machines import arm_host, require, runtime_of
from tests.support import ROOT, assert_same, parse, run_stock

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

COMPILED_OPS = [op for op in catalog.all_ops() if isinstance(op.cpu, str)]
# Long enough for attention's tiles at each vector width, and padded.
FEEDS = pretrained.text_inputs(2, 21)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    require("c++")
    return compile_host(tmp_path_factory.mktemp("host") / "host")


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return arm_host(tmp_path_factory.mktemp("arm"))


@pytest.fixture(scope="module")
def encoder():
    """The fused model, and what the original gives on stock onnxruntime."""
    pytest.importorskip("transformers")
    original = pretrained.exported("cross-encoder")
    return opwright.rewrite(original, fuse=True, verify=False).to_proto(), run_stock(
        original, FEEDS
    )


@pytest.fixture(scope="module")
def library(encoder, tmp_path_factory):
    return opwright.build(encoder[0], tmp_path_factory.mktemp("x86") / "kernels.so").path


@pytest.fixture(scope="module")
def arm_library(encoder, tmp_path_factory):
    require("aarch64-linux-gnu-gcc")
    path = tmp_path_factory.mktemp("aarch64") / "kernels.so"
    return opwright.build(encoder[0], path, "linux-aarch64").path


def assert_runs_the_encoder(host, library, encoder):
    fused, expected = encoder
    without_bodies = onnx.ModelProto.FromString(fused.SerializeToString())
    del without_bodies.functions[:]  # so that only the kernels can give an answer
    for outcome in host.run(library, [(fused, FEEDS), (without_bodies, FEEDS)]):
        assert not isinstance(outcome, str), outcome
        assert_same(outcome.outputs, expected, 2e-5)


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout


def test_the_library_is_small_and_needs_only_the_c_library(library):
    require("readelf", "nm")
    assert library.stat().st_size < 3e6
    assert re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "-d", library)) == ["libc.so.6"]
    assert output_of("nm", "-D", "--defined-only", library).split()[2:] == ["RegisterCustomOps"]


@pytest.mark.parametrize("release", ["1.20.1", "1.23.2", "installed"])
def test_one_library_serves_each_release(release, program, library, encoder):
    assert_runs_the_encoder(Host([program], runtime_of(release)), library, encoder)


@pytest.mark.parametrize("cpu", ["Nehalem", "Haswell"], ids=["no AVX", "no AVX-512"])
def test_one_library_serves_older_cpus(cpu, program, library, encoder):
    require("qemu-x86_64")
    host = Host(["qemu-x86_64", "-cpu", cpu, program], runtime_of("installed"))
    assert_runs_the_encoder(host, library, encoder)


def test_float16_on_a_cpu_that_cannot_convert_it(program, tmp_path):
    require("qemu-x86_64")
    text = """g (float16[a, b] x, float s, bool[a, b] m) => (float16[a, b] y)
        { y = opwright.MaskedSoftmax(x, s, s, m) }"""
    fused = opwright.rewrite(parse(text, domains=["opwright"]), fuse=True, verify=False).to_proto()
    x = np.random.default_rng(0).standard_normal((3, 21)).astype(np.float16)
    feeds = {"x": x, "s": np.ones((), np.float32), "m": x > 1}
    library = opwright.build(fused, tmp_path / "kernels.so").path
    host = Host(["qemu-x86_64", "-cpu", "Nehalem", program], runtime_of("installed"))
    (outcome,) = host.run(library, [(fused, feeds)])
    assert not isinstance(outcome, str), outcome
    assert_same(outcome.outputs, run_stock(fused, feeds), 1e-3)


def test_the_encoder_on_arm(arm, arm_library, encoder):
    assert_runs_the_encoder(arm, arm_library, encoder)


def test_neon_tiles_stay_in_registers(arm_library):
    listing = output_of("aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", arm_library)
    loops, block = [], {}
    for address, text in re.findall(r"^ +(\w+):\s+(.*)", listing, re.MULTILINE):
        block[address] = text
        if jump := re.match(r"(?:b|b\.\w+|[ct]bn?z)\s.*?(\w+) <", text):
            if jump[1] in block:
                loops.append("\n".join(list(block.values())[list(block).index(jump[1]) :]))
            block = {}
    # A whole tile is 8 rows of 2 registers.
    tiles = [loop for loop in loops if loop.count("fmla") == 16]
    assert len(tiles) >= 3
    for loop in tiles:
        assert len(set(re.findall(r"\b[vqs](\d+)\b", loop))) > 16
        assert not re.search(r"\[(sp|x29)\b", loop)


@pytest.mark.parametrize("op", COMPILED_OPS, ids=lambda op: op.name)
def test_each_ops_samples_on_arm(op, arm, tmp_path):
    samples = [
        sample
        for binding in filter(op.runs_in_session, op.bindings())
        for sample in op.samples(np.random.default_rng(0), *binding.values())
    ]
    jobs = [sample_model(op, sample, dynamic=True) for sample in samples]
    for value in (each for model, _ in jobs for each in model.graph.input):
        value.type.tensor_type.ClearField("shape")  # or `build` would refuse the bad samples
    library = opwright.build([model for model, _ in jobs], tmp_path / "op.so", "linux-aarch64")
    for sample, (model, _), outcome in zip(samples, jobs, arm.run(library.path, jobs), strict=True):
        if sample.raises:
            assert isinstance(outcome, str) and sample.raises in outcome, (sample, outcome)
            continue
        assert not isinstance(outcome, str), (sample, outcome)
        with np.errstate(all="ignore"):
            keywords = op.keywords(sample.attributes, len(model.graph.output))
            expected = op.evaluate(sample.inputs, keywords)
        tolerance = 4e-3 if expected[0].dtype == np.float16 else 2e-4
        assert_same(outcome.outputs, expected, 0 if op.moves_bits else tolerance)


def test_repeated_and_failing_sessions_are_clean_under_valgrind(program, library, encoder):
    require("valgrind")
    nodes = {node.op_type.partition("__")[0]: node for node in encoder[0].graph.node}

    def model_of(op, inputs, call):
        name = nodes[op].op_type
        return parse(f"g ({inputs}) => (y) {{ y = opwright.{name}{call} }}", domains=["opwright"])

    def ones(*shape):
        return np.ones(shape, np.float32)

    operands = "float[a, b] x, float[c, d, e] w, float[f] bias"
    linear = {"x": ones(19, 24), "w": ones(2, 24, 32), "bias": ones(64)}
    attention = model_of(
        "MaskedAttention",
        "float[a, b, c] x, float s, bool[d, e, f, g] m, int64[h, 2] spans",
        "<heads = 2, kv_heads = 2, merge_heads = 1>(x, x, x, s, s, m, , spans)",
    )
    packed = {"x": ones(1, 40, 16), "s": ones(), "m": np.zeros((2, 1, 1, 21), bool)}
    jobs = {
        "linear": (model_of("Linear", operands, "(x, w, bias)"), linear),
        "attention": (attention, packed | {"spans": np.array([[0, 21], [0, 19]])}),
        "one value for each column": (
            model_of("Linear", operands, "(x, w, bias)"),
            linear | {"bias": ones(3)},
        ),
        "span": (attention, packed | {"spans": np.array([[0, 21], [0, 2]])}),
        "build` again": (model_of("Linear", operands, "(x, w)"), linear),
        "must be str": (model_of("Linear", operands, "<activation = 1>(x, w, bias)"), linear),
    }
    checks = ["--leak-check=full", "--errors-for-leak-kinds=definite,indirect"]
    checks.append(f"--suppressions={ROOT}/tests/hosts/valgrind.supp")
    host = Host(["valgrind", "-q", *checks, "--error-exitcode=9", program], runtime_of("installed"))
    outcomes = dict(zip(jobs, host.run(library, [*jobs.values()], sessions=4, runs=3), strict=True))
    assert_same(outcomes.pop("linear").outputs, [25 * ones(19, 64)])
    assert_same(outcomes.pop("attention").outputs, [ones(1, 40, 16)], 1e-6)
    for message, outcome in outcomes.items():
        assert message in outcome
