"""The layouts that compiled kernels, bridge/shim.c and onnxruntime agree on."""

from enum import IntEnum

# A kernel's entry function, in LLVM's text.
SYMBOL = "opwright_compute"
# Orders streaming stores. It is defined only when the machine is known, so the text suits any.
FENCE = "opwright_fence"
# How `KernelContext_GetResource` asks the CUDA provider for its option `use_tf32`.
CUDA_RESOURCES_VERSION, USE_TF32 = 3, 10011


class Slot(IntEnum):
    """Positions in OrtApi, onnxruntime's append-only table of C functions."""

    CreateStatus = 0
    GetErrorMessage = 2
    GetTensorMutableData = 51
    CreateTensorTypeAndShapeInfo = 57
    SetTensorElementType = 58
    SetDimensions = 59
    GetTensorElementType = 60
    GetDimensionsCount = 61
    GetDimensions = 62
    GetSymbolicDimensions = 63
    GetTensorTypeAndShape = 65
    AllocatorFree = 76
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseTensorTypeAndShapeInfo = 99
    ReleaseAllocator = 132
    KernelContext_GetGPUComputeStream = 193
    GetTensorMemoryInfo = 194
    KernelContext_GetAllocator = 253
    KernelContext_GetResource = 265
    ShapeInferContext_GetInputTypeShape = 268
    ShapeInferContext_GetAttribute = 269
    ShapeInferContext_SetOutputTypeShape = 270
    SetSymbolicDimensions = 271
    ReadOpAttr = 272
    KernelContext_ParallelFor = 274
    KernelContext_GetScratchBuffer = 277


class State(IntEnum):
    """The 64-bit words that one node's kernel is given on every run."""

    COMPUTE = 0
    """`OrtStatus *compute(state, OrtKernelContext *)`"""
    API = 1
    REPORT = 2
    """`OrtStatus *report(api, failure)`, which the shim supplies."""
    IF_ON_CUDA = 3
    """The error for a session that has CUDA, until the first run has shown that it has none."""
    CONSTANT_INPUTS = 4
    """A bit for each input that no run can change."""
    KEPT = 5
    """Memory from malloc that the shim frees with the node. Bit 0 says that it is not ready."""
    ATTRIBUTES = 6
    """From here on, each attribute's position in these words and its length, then the values."""


class Failure(IntEnum):
    """A failure is Numba's exception record: a pointer, then a 32-bit number.

    These numbers mark records that live on the heap. With any other, it points to constant text.
    """

    TEXT = -1
    ORT_STATUS = -2
