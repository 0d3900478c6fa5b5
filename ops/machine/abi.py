"""The layouts that compiled kernels, this package and onnxruntime agree on."""

from enum import IntEnum

API_VERSION = 18
# The one function that a compiled kernel exports.
SYMBOL = "opwright_compute"


class Slot(IntEnum):
    """Positions in OrtApi, onnxruntime's append-only table of C functions."""

    CreateStatus = 0
    GetErrorMessage = 2
    CreateCustomOpDomain = 26
    CustomOpDomain_Add = 27
    AddCustomOpDomain = 28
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
    KernelInfoGetAttribute_float = 85
    KernelInfoGetAttribute_int64 = 86
    KernelInfoGetAttribute_string = 87
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseTensorTypeAndShapeInfo = 99
    ReleaseAllocator = 132
    KernelInfoGetAttributeArray_float = 162
    KernelInfoGetAttributeArray_int64 = 163
    KernelContext_GetGPUComputeStream = 193
    GetTensorMemoryInfo = 194
    KernelInfo_GetInputCount = 230
    KernelInfo_GetOutputCount = 231
    KernelInfo_GetInputName = 232
    KernelContext_GetAllocator = 253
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
    """`OrtStatus *report(failure)`, which the host supplies."""
    ATTRIBUTES = 3
    """From here on, each attribute's position in these words and its length, then the values."""


class Failure(IntEnum):
    """A failure is Numba's exception record: a pointer, then the length of the pickle there.

    These lengths mark our own records, which live on the heap and point to something else.
    """

    TEXT = -1
    ORT_STATUS = -2
