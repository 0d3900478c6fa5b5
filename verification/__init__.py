"""Deciding whether one model gives another's results.

The contract:

1. The truth is the original on onnxruntime. The ONNX reference stands in only for nodes that
   onnxruntime cannot run, and for a named fault of onnxruntime's that the other model is free of.
   In the second case the outcome says that the result has changed.
2. Every output must be within its type's tolerance, on every input set and in every way that the
   other model can be run. A small column is held to its own scale.
3. A larger error passes only if the original is measured to move as far under last-bit changes,
   and every value inside the model is right, given the original's values for those before it.
4. Agreement on NaNs or on empty tensors proves nothing. With no more than that, the outcome is
   "unverified".
"""
