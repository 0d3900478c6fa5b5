"""SmolLM2-135M in int4: a long prompt, and the next token after a short and a long one.

llama.cpp takes part if OPWRIGHT_LLAMA_BENCH names its `llama-bench`, built for this CPU, and
OPWRIGHT_LLAMA_MODEL a Q4_0 file of the same model.
"""

import functools
import gc
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from opwright import building
from opwright.models.timing import duration, race
from opwright.tools.benchmarks import chat_models
from opwright.tools.benchmarks.chat_models import Decoder, WithBinding, WithGenai, WithRun
from opwright.tools.benchmarks.contenders import THREADS
from opwright.tools.benchmarks.results import Table

_SHORT, _LONG, _STEPS, _ROUNDS, _PROMPTS = 32, 1000, 16, 3, 3
_CASES = (f"{_LONG:,}-token prompt", f"next token after {_SHORT}", f"after {_LONG:,}")
_PROBE_BYTES = 1 << 30
# Seconds for each of the cases.
Times = Sequence[float]


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _after_prompt(decoder: Decoder, length: int) -> tuple[float, float]:
    """The prompt's time, and the median of the tokens that follow."""
    # A passage that repeats itself, which the model goes on with and does not end.
    prompt = np.resize(np.arange(1000, 1011), length).tolist()
    decoder.reset(length + _STEPS + 2)
    first = _seconds(lambda: decoder.prompt(prompt))
    return first, statistics.median(_seconds(decoder.next_token) for _ in range(_STEPS))


def _time_decoder(open_decoder: Callable[[], Decoder]) -> Times:
    decoder = open_decoder()
    _after_prompt(decoder, _LONG)  # compiles, and grows onnxruntime's arena
    prompt, after_long = zip(*(_after_prompt(decoder, _LONG) for _ in range(_PROMPTS)), strict=True)
    after_short = [_after_prompt(decoder, _SHORT)[1] for _ in range(_PROMPTS)]
    return [statistics.median(each) for each in (prompt, after_short, after_long)]


def _time_llama(program: str, model: str) -> Times:
    """The better of its two kinds of attention."""

    def seconds(prompt: int, steps: int, depth: int) -> float:
        options = {"-p": prompt, "-n": steps, "-d": depth, "-t": THREADS, "-r": _PROMPTS}
        command = [program, "-m", model, "-fa", "0,1", "-o", "json"]
        command += [str(word) for option in options.items() for word in option]
        runs = json.loads(subprocess.check_output(command, timeout=600))
        return float(min(statistics.median(run["samples_ns"]) for run in runs)) / 1e9

    return [
        seconds(_LONG, 0, 0),
        *(seconds(0, _STEPS, depth) / _STEPS for depth in (_SHORT, _LONG)),
    ]


def _best_times(timers: Mapping[str, Callable[[], Times]]) -> dict[str, Times]:
    """They take turns, and only one is alive at a time."""
    rounds: dict[str, list[Times]] = {name: [] for name in timers}
    for _ in range(_ROUNDS):
        for name, timer in timers.items():
            rounds[name].append(timer())
            gc.collect()
    return {name: [*map(min, zip(*times, strict=True))] for name, times in rounds.items()}


def _bytes_read_per_second() -> float:
    """By NumPy's `max`, on each thread, over far more than the caches hold."""
    parts = np.split(np.ones(_PROBE_BYTES // 4, np.int32), THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        return _PROBE_BYTES / race({"read": lambda: lambda: [*pool.map(np.max, parts)]})["read"]


def _bandwidth(original: Path, times: Mapping[str, Times]) -> Table:
    """A token needs each weight and each row of the cache once, whatever a runtime really moves."""
    layers, heads, size = chat_models.cache_layout(original)
    weights = sum(file.stat().st_size for file in original.glob(f"{chat_models.MODEL_FILE}*"))
    config = json.loads((original / "genai_config.json").read_text())
    weights -= config["model"]["context_length"] * size * 4  # of the rotary tables, one row is read
    needed = [weights + 2 * layers * heads * size * 4 * (n + _STEPS // 2) for n in (_SHORT, _LONG)]
    rate = _bytes_read_per_second()
    cases = [
        f"{case} ({count / 1e6:.0f} MB)" for case, count in zip(_CASES[1:], needed, strict=True)
    ]
    table = Table(f"Share of the memory's {rate / 1e9:.0f} GB/s", ["Runtime", *cases])
    for name, each in times.items():
        shares = [count / rate / seconds for count, seconds in zip(needed, each[1:], strict=True)]
        table.rows.append([name, *(f"{share:.0%}" for share in shares)])
    return table


def _interfaces(label: str, folder: Path, with_kernels: bool) -> dict[str, Callable[[], Times]]:
    decoders: dict[str, Callable[[], Decoder]] = {
        "`session.run`": lambda: WithRun(folder, with_kernels),
        "IOBinding": lambda: WithBinding(folder, with_kernels),
        "onnxruntime-genai": lambda: WithGenai(folder, with_kernels),
    }
    return {
        f"{label}, {name}": functools.partial(_time_decoder, decoder)
        for name, decoder in decoders.items()
    }


def tables() -> Iterator[Table]:
    original = chat_models.built("int4")
    with tempfile.TemporaryDirectory() as folder:
        fused = chat_models.fused_copy(original, Path(folder, "fused"))
        building.build(fused / chat_models.MODEL_FILE, fused / chat_models.LIBRARY_FILE)
        stock, ours = (
            _interfaces("original", original, False),
            _interfaces("opwright", fused, True),
        )
        peers = dict(stock)
        if program := os.environ.get("OPWRIGHT_LLAMA_BENCH"):
            model = os.environ["OPWRIGHT_LLAMA_MODEL"]
            peers["llama.cpp, Q4_0"] = functools.partial(_time_llama, program, model)
        times = _best_times(peers | ours | _interfaces("fused, no kernels", fused, False))
    fastest = [*map(min, zip(*(times[name] for name in peers), strict=True))]
    table = Table("SmolLM2-135M in int4, and speed over the fastest peer", ["Runtime", *_CASES])
    for name, each in times.items():
        pairs = zip(each, fastest, strict=True)
        table.rows.append([name, *(f"{duration(own)} ({best / own:.2f}x)" for own, best in pairs)])
    yield table
    yield _bandwidth(original, {name: times[name] for name in (*stock, *ours)})
