import pytest

from zimage.errors import KernelError, is_out_of_memory


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (KernelError("the CUDA driver reports CUDA_ERROR_OUT_OF_MEMORY"), True),
        (KernelError("HIP reports hipErrorOutOfMemory"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (ValueError("the prompt 'out of memory' is too long"), False),
    ],
)
def test_each_library_is_understood_when_memory_runs_out(error, expected):
    assert is_out_of_memory(error) == expected
