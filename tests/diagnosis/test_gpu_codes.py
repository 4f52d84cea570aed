"""A GPU error gets the same diagnosis by its number, by its name and in the runtime's words."""

import pytest

from ipytriage import explain

from .advice import advice

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("number", "name", "code"),
    [
        (2, "cudaErrorMemoryAllocation", "gpu-driver-out-of-memory"),
        (35, "cudaErrorInsufficientDriver", "driver-too-old"),
        (209, "cudaErrorNoKernelImageForDevice", "gpu-not-in-build"),
        (700, "cudaErrorIllegalAddress", "illegal-access"),
        (710, "cudaErrorAssert", "device-side-assert"),
        (716, "cudaErrorMisalignedAddress", "kernel-fault"),
        (719, "hipErrorLaunchFailure", "kernel-fault"),
    ],
)
@pytest.mark.parametrize(
    "form",
    ["Cuda error: {0}[launch(tiles)]", "Triton Error [CUDA]: Code: {0}", "CUDA failure {0}", "{1} in fill"],
)
def test_a_number_or_a_name_is_enough(number, name, code, form):
    assert explain(f"RuntimeError: {form.format(number, name)}").diagnoses[0].code == code


@pytest.mark.parametrize("text", ["CUDA error 2.5 is the mean", "ship error 700", "CUDA runtime 700 ms"])
def test_other_numbers_are_left_alone(text):
    assert not explain(text).diagnoses


def test_a_program_that_needs_its_gpu_is_not_sent_to_the_cpu():
    error = "RuntimeError: CUDA error: an illegal memory access was encountered"
    for package, sent in (("torch", True), ("vllm", False)):
        frame = f'  File "/e/site-packages/{package}/run.py", line 5, in step'
        first = explain(f"Traceback (most recent call last):\n{frame}\n{error}").diagnoses[0]
        assert ("on the CPU" in advice(first)) == sent
