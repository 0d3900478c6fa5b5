"""Runs models on whichever onnxruntime this interpreter has: `python run_jobs.py FOLDER`.

Each `NAME.onnx` in the folder runs on `NAME.npz`, and leaves `NAME.out.npz` or `NAME.error`.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

options = onnxruntime.SessionOptions()
options.log_severity_level, options.intra_op_num_threads = 4, 1
for path in sorted(Path(sys.argv[1]).glob("*.onnx")):
    stored = np.load(path.with_suffix(".npz"))
    try:
        session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        outputs = session.run(None, dict(stored))
    except Exception as error:
        path.with_suffix(".error").write_text(str(error))
    else:
        texts = [each.astype(str) if each.dtype == object else each for each in outputs]
        np.savez(path.with_suffix(".out.npz"), *texts)
