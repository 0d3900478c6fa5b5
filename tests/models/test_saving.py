"""Nothing is lost, whatever happens while a model is written."""

import os
import resource
import shutil
import signal
import stat
import sys

import onnx
import onnx_ir as ir
import pytest

import opwright
from opwright.models import loading, saving
from opwright.models.errors import InputError
from tests.models.weights import SIZE, assert_runs, contents, status_of, write_model
from tests.support import op_types

WEIGHT_BYTES = 2 * 4 * SIZE


def rewrite(source, output):
    opwright.rewrite(source, verify=False).save(output)


def with_a_changed_weight(path):
    """As if a rule had changed it, so that the data file must be written anew."""
    model = loading.load(path)
    value = model.graph.initializers["a"]
    value.const_value = ir.tensor(value.const_value.numpy() + 3, name="a")
    return model


@pytest.fixture
def replacement(tmp_path):
    """A result, and the path of an earlier one with other weights."""
    output = tmp_path / "out" / "model.onnx"
    rewrite(write_model(tmp_path / "earlier.onnx", step=5), output)
    return opwright.rewrite(write_model(tmp_path / "new.onnx"), verify=False), output


def save_in_a_child(result, output, signal_number, at_call):
    """Signal a forked process at its nth change to the disk, and say whether it got that far."""
    if (child := os.fork()) == 0:
        calls = iter(range(1, 10**6))

        def trip(frame, event, function):
            changes = ("fsync", "replace", "unlink", "copy_file_range")
            if event == "c_call" and function.__name__ in changes and next(calls) == at_call:
                os.kill(os.getpid(), signal_number)

        status = 1
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.setprofile(trip)
            result.save(output)
            status = 0
        except KeyboardInterrupt:
            status = 130
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 130, -signal_number)
    return status != 0


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_at_any_step_leaves_the_earlier_model_or_the_new_one(replacement, signal_number):
    result, original = replacement
    steps_seen, call = set(), 0
    while True:
        call += 1
        output = (
            shutil.copytree(original.parent, original.parent.with_name(str(call))) / "model.onnx"
        )
        if not save_in_a_child(result, output, signal_number, call):
            break
        step = 5 if output.read_bytes() == original.read_bytes() else 1
        assert_runs(output, step)
        steps_seen.add(step)
    assert steps_seen == {1, 5}


def test_ctrl_c_leaves_nothing_behind(replacement):
    result, output = replacement
    before = contents(output.parent)
    assert save_in_a_child(result, output, signal.SIGINT, at_call=2)
    assert contents(output.parent) == before


@pytest.mark.parametrize("room", [100, WEIGHT_BYTES + 100], ids=["for data", "for the model"])
def test_a_full_disk_changes_nothing(replacement, room):
    result, output = replacement
    result.model.doc_string = "long " * WEIGHT_BYTES
    before, limits = contents(output.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(InputError, match=r"cannot write .*File too large"):
            result.save(output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(output.parent) == before


@pytest.mark.parametrize(
    "layout", [{}, {"location": "weights.bin"}, {"all_tensors_to_one_file": False}]
)
def test_the_output_may_be_the_input(tmp_path, layout):
    path = write_model(tmp_path / "model.onnx", **layout)
    before = contents(tmp_path)
    assert status_of("rewrite", path, "-o", path) == 0
    after = contents(tmp_path)
    assert [name for name in before | after if before.get(name) != after.get(name)] == [path.name]
    assert_runs(path)
    rewrite(path, path)
    assert contents(tmp_path) == after


def test_changed_weights_replace_the_data_file_and_can_be_saved_again(tmp_path):
    path = tmp_path / "out" / "model.onnx"
    rewrite(write_model(tmp_path / "in.onnx"), path)
    for step in (2, 3, 4):
        model = with_a_changed_weight(path)
        saving.save(model, path)
        assert_runs(path, step)
        assert [file.stat().st_size for file in path.parent.glob("*.data")] == [WEIGHT_BYTES]
    saving.save(model, tmp_path / "again.onnx")
    assert_runs(tmp_path / "again.onnx", 4)


@pytest.mark.parametrize("name", ["copy.onnx", "model.onnx.bak"])
def test_a_data_file_that_another_model_uses_is_kept(replacement, name):
    result, output = replacement
    other = shutil.copy(output, output.with_name(name))
    result.save(output)
    assert_runs(output)
    assert_runs(other, step=5)


def test_the_data_file_of_a_renamed_model_is_kept(replacement):
    result, output = replacement
    other = output.rename(output.with_name("renamed.onnx"))
    result.save(output)
    assert_runs(output)
    assert_runs(other, step=5)


def test_saving_over_an_earlier_output_settles_at_once(replacement):
    result, output = replacement
    result.save(output)
    first = contents(output.parent)
    result.save(output)
    assert contents(output.parent) == first
    assert len(first) == 2


@pytest.mark.parametrize("fuse", [False, True])
def test_the_same_input_gives_the_same_bytes_and_a_second_rewrite_none_new(tmp_path, fuse):
    source = write_model(tmp_path / "in.onnx")
    first, second, third = (tmp_path / name / "model.onnx" for name in "abc")
    for model, output in ((source, first), (source, second), (first, third)):
        opwright.rewrite(model, fuse=fuse, verify=False).save(output)
    assert op_types(first) != op_types(source)
    assert contents(first.parent) == contents(second.parent) == contents(third.parent)


def test_weights_too_large_for_protobuf_move_to_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_LARGEST_INLINE_WEIGHTS", WEIGHT_BYTES - 1)
    result = opwright.rewrite(onnx.load(write_model(tmp_path / "in.onnx")))
    assert result.report.verification
    result.save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size == WEIGHT_BYTES
    assert_runs(tmp_path / "out.onnx")


def test_a_private_file_stays_private(replacement):
    result, output = replacement
    output.chmod(0o600)
    result.save(output)
    assert stat.S_IMODE(output.stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["in.onnx.data", "pipe", "."])
def test_only_a_plain_file_that_holds_no_weights_is_replaced(tmp_path, name):
    source = write_model(tmp_path / "in.onnx")
    os.mkfifo(tmp_path / "pipe")
    before = contents(tmp_path)
    assert status_of("rewrite", source, "-o", tmp_path / name, "--no-verify") == 2
    assert contents(tmp_path) == before
