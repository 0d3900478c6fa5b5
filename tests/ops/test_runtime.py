"""The bridge to onnxruntime."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import opwright
from opwright.ops.kernel import jit, output, parallel_for, require, scratch
from tests.support import assert_same, kernels_that_ran, parse, python, run_stock

FILL = """
fill (float[b, n] x, bool[k] mask) => (float[b, n] y) <float value = {-7}> {
    y = Where(mask, value, x)
}"""
X, MASK = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([True, False, True])
FEEDS, FILLED = {"x": X, "mask": MASK}, np.where(MASK, np.float32(-7), X)
RUN_FILL = """
import sys, numpy as np, opwright
session = opwright.InferenceSession(sys.argv[1])
feeds = {"x": np.ones((1, 3), np.float32), "mask": np.array([True, False, True])}
def run(_=None):
    return session.run(None, feeds)[0].tolist()
"""
RAN_FILL = "[[-7.0, 1.0, -7.0]]\n"


@jit
def _halve_one(ctx, index, x, out, fails_by):
    doubled = scratch(ctx, 1000, np.int64)
    doubled[0] = 2 * x[index]
    if x[index] % 2 and fails_by == "raise":
        raise ArithmeticError("an odd number has no half")
    require(x[index] % 2 == 0, "{} at position {} is odd (100%)", x[index], index)
    out[index] = doubled[0] // 4


def _halve(ctx, x, fails_by):
    out = output(ctx, 0, x.shape, np.int64)
    parallel_for(ctx, _halve_one, out.size, (x.data, out, fails_by))


def _halve_reference(x, *, fails_by: str = "require"):
    return x // 2


opwright.define_op(
    "Halve",
    domain="test.runtime",
    inputs={"x": np.int64},
    outputs={"y": np.int64},
    reference=_halve_reference,
    cpu=_halve,
)


def open_session(text, options=None):
    model = parse(text, domains=("opwright", "test.runtime"))
    return opwright.InferenceSession(model.SerializeToString(), options)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    path = tmp_path_factory.mktemp("fused") / "fill.onnx"
    opwright.rewrite(parse(FILL), fuse=True).save(path)
    return path


def test_one_file_runs_on_the_kernel_and_on_stock_onnxruntime(fused, tmp_path):
    assert kernels_that_ran(fused, FEEDS, tmp_path) == ["MaskedFill"]
    assert_same(opwright.InferenceSession(fused).run(None, FEEDS), [FILLED])
    assert_same(run_stock(fused, FEEDS), [FILLED])


def test_options_can_be_registered_twice_and_serve_many_sessions(fused):
    options = onnxruntime.SessionOptions()
    opwright.register(options)
    opwright.register(options)
    sessions = [onnxruntime.InferenceSession(fused, options) for _ in range(20)]
    del options, sessions[::2]
    for session in sessions:
        assert_same(session.run(None, FEEDS), [FILLED])
        with pytest.raises(Exception, match="sizes 3 and 2 do not broadcast"):
            session.run(None, FEEDS | {"mask": MASK[:2]})


def test_the_session_infers_output_types_and_shapes():
    session = open_session("""g (int16[b, 1] x, bool[5] mask, int16 value) => (y) {
        y = opwright.MaskedFill(x, mask, value) }""")
    (result,) = session.get_outputs()
    assert (result.type, result.shape) == ("tensor(int16)", ["b", 5])


@pytest.mark.parametrize(
    ("fails_by", "message"),
    [
        ("require", r"7 at position 4321 is odd \(100%\)"),
        ("raise", "ArithmeticError: an odd number has no half"),
    ],
)
def test_a_failure_in_a_parallel_task_names_its_cause_and_spares_the_session(fails_by, message):
    session = open_session(
        f'g (int64[n] x) => (y) {{ y = test.runtime.Halve<fails_by="{fails_by}">(x) }}'
    )
    x = np.arange(0, 10_000, 2)
    with pytest.raises(Exception, match=message):
        session.run(None, {"x": np.where(np.arange(x.size) == 4321, 7, x)})
    with pytest.raises(Exception, match="odd"):
        session.run(None, {"x": x + 1})
    assert_same(session.run(None, {"x": x}), [np.arange(5000)])


def test_an_attribute_of_the_wrong_kind_is_refused():
    with pytest.raises(Exception, match="the attribute axis must be int"):
        open_session("g (float[n] x, int64 c) => (y) { y = opwright.TensorSplit<axis=1.5>(x, c) }")


def test_a_kernel_runs_without_the_gil():
    session = open_session("g (int64[n] x) => (y) { y = test.runtime.Halve(x) }")
    feeds, calls = {"x": np.zeros(1000, np.int64)}, []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
    threading.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
    try:
        session.run(None, feeds)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    package = os.path.dirname(opwright.ops.__file__)  # noqa: PTH120
    assert calls
    assert not [name for name in calls if name.startswith(package)]


def test_a_bound_output_may_be_the_input_itself(fused):
    session = opwright.InferenceSession(fused)
    x = np.random.default_rng(0).standard_normal((300, 1001), np.float32)
    mask = np.arange(1001) % 300 < 140
    expected = np.where(mask, np.float32(-7), x)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_cpu_input("mask", mask)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    session.run_with_iobinding(binding)
    assert_same([x], [expected])


def test_a_bound_output_of_the_wrong_shape_is_refused_and_left_alone(fused):
    session, small = opwright.InferenceSession(fused), np.zeros((1, 3), np.float32)
    binding = session.io_binding()
    for name, data in FEEDS.items():
        binding.bind_cpu_input(name, data)
    binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(Exception, match=r"(?i)shape"):
        session.run_with_iobinding(binding)
    assert not small.any()


def test_a_value_that_is_read_again_is_not_overwritten():
    model = parse("""g (float[2, 3] x, bool[3] mask) => (float[2, 3] y) <float value = {-7}> {
        negated = Neg(x)  filled = Where(mask, value, negated)  y = Add(filled, negated) }""")
    session = opwright.InferenceSession(
        opwright.rewrite(model, fuse=True).to_proto().SerializeToString()
    )
    assert_same(session.run(None, FEEDS), [np.where(MASK, np.float32(-7), -X) - X])


def test_many_threads_share_a_session_and_open_their_own(fused):
    shared = opwright.InferenceSession(fused)

    def work(seed):
        x = np.random.default_rng(seed).standard_normal((200, 501), np.float32)
        mask = np.arange(501) % (seed + 2) == 0
        for session in [opwright.InferenceSession(fused), *[shared] * 20]:
            result = session.run(None, {"x": x, "mask": mask})
            assert_same(result, [np.where(mask, np.float32(-7), x)])

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(work, range(16)))) == 16


def run_fill(fused, cache, extra="print(run())"):
    done = python(RUN_FILL + extra, fused, env=os.environ | {"OPWRIGHT_CACHE_DIR": str(cache)})
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_cache_is_filled_by_many_processes_used_and_mended(fused, tmp_path):
    command = [sys.executable, "-c", RUN_FILL + "print(run())", fused]
    environment = os.environ | {"OPWRIGHT_CACHE_DIR": str(tmp_path)}
    racers = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(3)]
    assert [racer.communicate(timeout=240)[0].decode() for racer in racers] == [RAN_FILL] * 3
    (kernel,) = tmp_path.iterdir()
    script = "print(run(), {'onnx', 'numba'} & set(sys.modules))"
    written, code = kernel.stat().st_mtime_ns, kernel.read_bytes()
    assert run_fill(fused, tmp_path, script).endswith("]] set()\n")
    assert kernel.stat().st_mtime_ns == written

    kernel.write_bytes(code[:500] + bytes(len(code) - 500))
    assert run_fill(fused, tmp_path) == RAN_FILL
    assert any(kernel.read_bytes()[500:])


def test_a_cache_that_cannot_be_written_is_no_obstacle(fused, tmp_path):
    (tmp_path / "file").touch()
    assert run_fill(fused, tmp_path / "file" / "cache") == RAN_FILL


def test_forked_workers_and_exit_with_sessions_alive(fused):
    from opwright.ops.bridge import kernel_cache

    script = """
import multiprocessing
def reopen_and_run(_):
    return opwright.InferenceSession(sys.argv[1]).run(None, feeds)[0].tolist()
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(reopen_and_run, range(4)) == [run()] * 4
print(run())
"""
    assert run_fill(fused, kernel_cache.folder(), script) == RAN_FILL


def test_an_edit_to_a_helper_in_another_file_recompiles_the_kernel(tmp_path):
    (tmp_path / "my_op.py").write_text("""
import numpy as np, opwright, helper
from opwright.ops.kernel import output
def kernel(ctx, x):
    output(ctx, 0, (1,), np.int64)[0] = helper.change(x.data[0])
opwright.define_op("Change", domain="mine", inputs={"x": np.int64}, outputs={"y": np.int64},
                   reference=lambda x: x, cpu=kernel)
""")
    model = parse("g (int64[1] x) => (y) { y = mine.Change(x) }", domains=["mine"])
    onnx.save(model, tmp_path / "model.onnx")
    script = """import sys, numpy, opwright, my_op
print(opwright.InferenceSession(sys.argv[1]).run(None, {"x": numpy.array([1])})[0][0])"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OPWRIGHT_CACHE_DIR": str(tmp_path)}
    for step in (1, 200):
        (tmp_path / "helper.py").write_text(
            f"from opwright.ops.kernel import jit\n@jit\ndef change(x): return x + {step}"
        )
        assert python(script, tmp_path / "model.onnx", env=environment).stdout == f"{1 + step}\n"
