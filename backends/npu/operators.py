"""The known errors of Ascend's operators and graphs."""

from backends.npu.codes import MESSAGE, MESSAGES, REASON, STATUS, code, message
from backends.signature import Detail, Signature

OPERATOR = Detail(r"(?:call |operator name is |kernel_name=)((?:aclnn|(?<!call\s))[a-z]\w+)", "The operator is {}.")
ATB = Detail(
    r"\w+operation\b|setup failed",
    "ATB writes its reason to its own log, or to the console with ASDOPS_LOG_TO_STDOUT=1.",
)
EXPERTS = Detail(
    r"moedistribute|dispatchffncombine",
    "The experts' exchange limits the tokens and experts per rank: lower max_num_seqs, change the expert-parallel "
    "size, or raise HCCL_BUFFSIZE.",
)

SIGNATURES = (
    Signature(
        "npu-rope-size",
        "The rotary kernel got the head size where the smaller rotary size belongs.",
        "Rotate only the rotary slice, and pass its size.",
        (r"wrong rotarycoeff",),
    ),
    Signature(
        "npu-dtype-unsupported",
        "An operator does not take this dtype on this chip. The 310P and the first 910 have no bfloat16, and A2 and "
        "A3 have no float8.",
        "Choose a dtype or a quantization that the message lists, such as `--dtype float16`.",
        (
            r"not implemented for dt_\w+",
            r"dtype support list",
            r"data type dt_\w+ of input [^\n]{0,40}?is not supported",
        ),
        details=(OPERATOR, Detail(r"\b(dt_\w+)", "The dtype is {}.")),
        logs_only=True,
    ),
    Signature(
        "npu-op-unsupported",
        "CANN has no kernel of this operator for this chip, dtype and format.",
        "Try `--dtype float16` and enforce_eager, and check that the kernels package for this chip is installed.",
        (r"ez300[23]\b", r"of ops kernel \[\w+\] is unsupported", r"cannot find bin(ary)? (of|for) op"),
        details=(
            Detail(r"(?:optype \[|(?:of|for) op\s)(\w+)", "The operator is {}."),
            Detail(r"key \S{0,12}\|bf16/", "Its input is bfloat16, which the 310P and the first 910 lack."),
        ),
        logs_only=True,
    ),
    Signature(
        "npu-basic-op-failed",
        "CANN found no kernel even for a basic operator. The kernels package is probably missing, or made for another "
        "chip or toolkit; otherwise this chip lacks the dtype.",
        "Try `torch.zeros(1).npu() + 1`. If that fails, install the kernels package, or use the image, for the chip "
        "that `npu-smi info` shows. If not, try `--dtype float16`.",
        (r"call aclnn(inplace)?(zero|one|fillscalar|normal|arange|add|mul|copy) failed[^\n]{0,40}?561103",),
        details=(OPERATOR,),
        symptom=True,
        logs_only=True,
    ),
    Signature(
        "npu-mla-heads",
        "Graph-mode MLA takes only 32, 64 or 128 query heads per KV head.",
        "Choose a tensor-parallel size that gives one of these, or leave graph mode.",
        (r"mla only support \{",),
    ),
    Signature(
        "npu-graph-streams",
        "The device ran out of streams or events, which every captured graph uses.",
        "List fewer cudagraph_capture_sizes, or use full-graph mode. A later driver and CANN may hold more.",
        (
            r"aclgraph has insufficient available streams",
            code(207007, 207008, 207009),
            *message("el0008", "el0009", "el0010"),
            r"stream resources are insufficient",
            r"alloc sq cq fail",
        ),
        details=(
            Detail(
                r"alloc sq cq fail", "This wording points to an old driver: try HDK 25.5.1 or later.", anywhere=True
            ),
        ),
    ),
    Signature(
        "npu-host-fallback",
        "An operator has no NPU kernel, so it runs on the CPU or, where that is forbidden, fails.",
        "Use a supported operator or dtype, or a torch-npu release that has the kernel.",
        (r"is not currently supported on the npu backend", r"cpu fallback is disabled by torch_npu"),
        "warning",
    ),
    Signature(
        "npu-core-fault",
        "A kernel faulted or timed out on the device. The process cannot be trusted afterwards.",
        "Run again with ASCEND_LAUNCH_BLOCKING=1 to find the operator, and check `npu-smi info -t health`.",
        (
            code(*range(507014, 507019), *range(507034, 507037), *range(507042, 507047)),
            r"the (aicore|vector core|aicpu) execution (is abnormal|times out|timed out)",
            r"there is an? (exception of )?(aicore|aivec|fftsplus ai\w+) error",
        ),
        details=(
            STATUS,
            OPERATOR,
            Detail(
                r"address of the mte instruction is out of range", "A kernel read or wrote out of range.", anywhere=True
            ),
        ),
        symptom=True,
        fault=True,
    ),
)
#: A failure of HCCL comes wrapped in these too, so they rank below its errors.
WRAPPERS = (
    Signature(
        "npu-task-failed",
        "Work on the device failed or timed out: a kernel faulted, or a collective waited for a rank that had failed.",
        "Look for an earlier error on each rank, and run again with enforce_eager and ASCEND_LAUNCH_BLOCKING=1.",
        (code(507011, 507048, 507049, 507057),),
        details=(STATUS,),
        symptom=True,
        fault=True,
    ),
    Signature(
        "npu-op-failed",
        "An operator failed. It may not support this chip, dtype or shape. Operators are queued, so the one named "
        "first in the log is at fault, and the Python traceback may point at a later call.",
        "Run again with ASCEND_LAUNCH_BLOCKING=1, read the text after `detail:`, and check that the engine "
        "supports the chip that `npu-smi info` shows.",
        (
            r"exception raised from operationsetup",
            r"call aclnn\w+ failed",
            r"the current working operator name is",
            code(161001, 161002, 361001, 561000, 561001, 561002, 561103),
            r"nn_parameter_error",
            r"ez1001\W[^\n]{0,40}?\d\.\d{3}\.\d{3}",
            r"tiling (data |func |check )?failed",
            r"operation setup failed",
            r"runtimeerror: setup failed!",
        ),
        symptom=True,
        details=(OPERATOR, STATUS, REASON, ATB, EXPERTS),
    ),
    Signature(
        "npu-call-failed",
        "A call into CANN failed.",
        "Run again with ASCEND_LAUNCH_BLOCKING=1, and read the first ERROR under ~/ascend/log. Check that driver, CANN "
        "and torch-npu are releases that go together.",
        (
            r"(npu|ops) function error",
            r"acl\w+ failed\W[^\n]{0,20}error code",
            r"e[a-z\d]9999: inner error",
            r"acl stream synchronize failed",
            r"call acl api failed",
            r"\[error\] (runtime|ascendcl|drv|ge|op|tbe)\(\d",
            *message(*MESSAGES),
        ),
        details=(STATUS, MESSAGE, REASON),
        survivable=True,
        symptom=True,
        logs_only=True,
        first_only=True,
    ),
)
