"""Which words of a runtime tell of a fault of the device, as against a call that it turned down."""

import re

#: A launch that a runtime refuses for its arguments harms nothing.
_HARMLESS = r"invalid (configuration|argument|value)|operation not supported|CUBLAS_STATUS_(NOT_SUP|INV)"
_DEVICE_FAULT = re.compile(
    rf"(CUDA|HIP) error(?!: ({_HARMLESS}))"
    r"|synStatus|HSA_STATUS_ERROR|\bXid\b|execution_failed|launch (failure|timed out)|device-side assert triggered"
    r"|illegal (memory )?(access|address|instruction)|(misaligned|out-of-range) address|out of memory|sticky"
    r"|(memory access|page|segmentation|device) fault|device[ _](is |was )?lost"
    r"|(ECC|hardware|aicore|aicpu|vector core) (error|exception|timeout)",
    re.IGNORECASE,
)


def tells_of_device_fault(text: str) -> bool:
    return bool(_DEVICE_FAULT.search(text))
