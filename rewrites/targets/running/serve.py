"""The child process: `python serve.py RUNTIME` answers requests until its input ends.

It needs no installed opwright. A runtime's `runner.py` may import NumPy, the runtime,
`running.messages` and other runners, and defines:

- `version() -> str`, such as "openvino 2026.5.1";
- `load(model: Model) -> Run`. Tensors are arrays, or `Packed` where NumPy lacks the type.

A request is `[verb, arguments...]`, and its answer `[error, result]`. Any verb other than "load"
and "run" calls the runner's function of that name.
"""

import importlib
import os
import sys
import types
from pathlib import Path


def _serve(runtime: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print
    # Empty packages stand in for ours, whose own code imports what this environment may lack.
    for name in ("opwright", "opwright.rewrites", "opwright.rewrites.targets"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(__file__).parents[1])]
    from opwright.rewrites.targets.running.messages import Model, Port, Run, receive, send

    runner = importlib.import_module(f"opwright.rewrites.targets.runtimes.{runtime}.runner")
    loaded: dict[str, Run] = {}
    while True:
        try:
            verb, *arguments = receive(sys.stdin.buffer)
        except EOFError:
            return
        try:
            if verb == "load":
                path, *sides, allows_cpu = arguments
                inputs, outputs = ([Port(*each) for each in side] for side in sides)
                loaded.clear()
                loaded["run"], result = runner.load(Model(path, inputs, outputs, allows_cpu)), None
            else:
                result = (loaded.get(verb) or getattr(runner, verb))(*arguments)
            send(answers, [None, result])
        except Exception as error:  # the runtimes' errors share no base class
            send(answers, [str(error) or repr(error), None])


if __name__ == "__main__":
    _serve(sys.argv[1])
