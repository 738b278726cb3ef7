"""Errors of vLLM, SGLang and transformers about a model or a setting. None of them labels a case."""

from dataclasses import replace

from backends.signature import Detail, Signature

#: How a message says that something is not allowed, and how it says what to do.
REFUSAL = (
    r"(n(o|')t (yet |currently )?(support|compatible(?!\swith\sinput\stensor))"
    r"|unsupported|incompatible with|only support|cannot be used)"
)
REMEDY = (
    r"((please|try|consider|you (can|may|must|need to|should)) (to )?"
    r"(set|us(e|ing)|pass|add|enabl|enforc|adjust|disabl|increas|decreas|reduc|lower|specif|upgrad|install|export|remov|unset)"
    r"|(?<![\w-])--[a-z]+-[a-z]|\b(vllm|sglang)_[a-z_]+=)"
)
TWO_LINES = r"([^\n]{0,400}\n)??[^\n]{0,400}?"
#: The files in which engines and their plugins check their settings.
SETTINGS_CODE = (
    r"(vllm|sglang)\w*/(.*/)?"
    r"((config|configs|arg_groups|platforms|bucketing|quantization)/\w+"
    r"|\w*config|arg_utils|server_args|cli_args|platform|envs)\.py"
    r":(?!get_current)"
)
MESSAGE = Detail(r"(?:error,|failed,|(?:value|assertion|runtime|ted|type)error\]?:) ([^\n]{5,160})", "It says: {}")

ROWS = (
    Signature(
        "parallel-size-indivisible",
        "A dimension of the model does not divide as the parallel size, or the quantization's block size, requires.",
        "Choose a tensor-parallel size that divides it, usually a smaller one, and use the other cards for pipeline, "
        "data or expert parallelism.",
        (
            r"must be divisible by tensor parallel size",
            r"is not divisible by (weight quantization block|min_thread|group_size|tp|tensor)",
            r"assertionerror: \d+ is not divisible by \d",
            r"is not aligned with the quantized weight shape",
            r"size_[kn] [^\n]{0,20}?(must|is not) (be )?divisible by",
            r"assert (self\.)?\w{1,30} % (self\.)?\w{0,10}tp_size == 0[\s\S]{0,400}?assertionerror",
            r"divisible by (the )?(tp|ep|tensor.parallel|expert.parallel|world).size",
        ),
        details=(Detail(r"(\d+)\)? (?:must be|is not) divisible by [^\d\n]{0,60}(\d+)", "{} does not divide by {}."),),
    ),
    Signature(
        "too-few-cards",
        "The parallel sizes ask for more cards than the engine, or its Ray cluster, can see.",
        "Lower them, or check the visible-device variables, the container's cards and `ray status`. Across hosts, "
        "set VLLM_HOST_IP to the address that Ray uses. If Ray lists the cards, compare their resource's name.",
        (
            r"is larger than the number of available \w+ \(",
            r"exceeds the total number of available \w+ in the placement",
            r"cannot provide a placement group",
            r"current node has no \w+ available",
            r"not enough resources to allocate \d+ placement",
            r"no available node types can fulfill resource request",
            r"must be less than or equal to the number of visible devices",
            r"please set tensor_parallel_size \(\d+\) to less than",
            r"ray does not allocate any",
        ),
        details=(
            Detail(r"world size \((\d+)\) is larger[^(]{0,60}\((\d+)\)", "It needs {} and sees {}."),
            Detail(r"world_size \((\d+)\) must be less[^(]{0,60}\((\d+)\)", "It needs {} and sees {}."),
        ),
        survivable=True,
    ),
    Signature(
        "model-unknown",
        "This release of the engine, or of transformers, does not know the model's architecture.",
        "Upgrade both to releases that list the model, or try `--model-impl transformers` or `--trust-remote-code`.",
        (
            r"but transformers does not recognize this architecture",
            r"\] are not supported for now",
            r"has no (vllm|sglang) implementation",
            r"unrecognized (model in|configuration class)",
            r"is not supported in-tree anymore",
            r"gguf model with architecture \w+ is not supported",
        ),
        details=(Detail(r"(?:model type `|architectures \['|with architecture )([\w.-]+)", "The model is {}."),),
    ),
    Signature(
        "model-needs-remote-code",
        "The model comes with code of its own, which the engine runs only when told to.",
        "Read that code, then pass `--trust-remote-code`.",
        (r"contains custom code which must be executed", r"requires you to execute the \w+ file"),
    ),
    Signature(
        "model-not-found",
        "The model's files could not be had: the path or name is wrong, the repository is gated, or the hub cannot "
        "be reached.",
        "For a local model, check the path and the mount from inside the container. For the hub, check the name, "
        "HF_TOKEN and the proxy.",
        (
            r"repo id must (be in the form|use alphanumeric)",
            r"gatedrepoerror",
            r"you are trying to access a gated repo",
            r"repositorynotfounderror",
            r"localentrynotfounderror",
            r"is not a local folder and is not a valid model",
            r"invalid repository id or local directory",
            r"we couldn't connect to '",
            r"cannot find any model weights",
            r"does not appear to have a file named",
            r"can.t load the (configuration|tokenizer|model) (of|for) ",
            r"offlinemodeisenabled",
            r"outgoing traffic has been disabled",
            r"no such file or directory:? [^\n]{0,300}?(\.safetensors|/config\.json)",
            r"shard file\(s\) missing from",
            r"huggingface\.co., port=443\): max retries exceeded",
        ),
        survivable=True,
    ),
    Signature(
        "download-failed",
        "The engine fetches a model, a vocabulary or prebuilt kernels, and could not reach their source.",
        "Check the proxy and its certificates. Without a network, bring the files along: set TIKTOKEN_ENCODINGS_BASE, "
        "or install flashinfer-cubin.",
        (
            r"error downloading or loading vocab file",
            r"failed to download (cubin|[^\n]{0,200}?\.cubin)",
            r"certificate_verify_failed",
            r"exceptions\.proxyerror",
        ),
        first_only=True,
        survivable=True,
    ),
    Signature(
        "chat-template-missing",
        "A chat request came for a model whose tokenizer has no chat template.",
        "Pass one with `--chat-template`, or use the completions endpoint.",
        (r"default chat template is no longer allowed", r"because tokenizer\.chat_template is not set"),
        "warning",
    ),
    Signature(
        "checkpoint-damaged",
        "A weight file is cut short, or is only a Git LFS pointer.",
        "Compare the files' sizes and checksums with the source, and fetch them again.",
        (r"error while deserializing header", r"pytorchstreamreader failed", r"invalid load key, '"),
    ),
    Signature(
        "checkpoint-mismatch",
        "The checkpoint's tensors do not have the names or shapes that the engine's model expects. Usually the "
        "engine does not support this quantization or layout of the model, or was not told of it.",
        "Check quantization_config and `--quantization` (on Ascend, `ascend` for ModelSlim weights), and try the "
        "original checkpoint and a later engine.",
        (
            r"keyerror: ['\"][\w.]{0,80}(layers|blocks|lm_head|embed_tokens|visual)\.[\w.]{1,120}['\"]",
            r"following weights were not initialized from checkpoint",
            r"there is no module or parameter named",
            r"attempted to load weight \(",
            r"param(_data|\.data)?\.(shape|size\(\)) == loaded_weight[\s\S]{0,400}?assertionerror",
            r"size mismatch for [\w.]+: copying a param",
            r"unknown quantization (method|type)",
            r"does not match the quantization method specified",
            r"cannot find the config file for",
            r"weight_loader[\s\S]{0,900}?(exceeds dimension size|must match the|is invalid for input of size)",
            r"load_weights[\s\S]{0,600}?keyerror: ",
        ),
        details=(Detail(r"(?:keyerror: |parameter named |checkpoint: \{)['\"]([\w.]+)", "The tensor is {}."),),
    ),
    Signature(
        "dtype-refused",
        "The model or its quantization does not take the dtype that was chosen.",
        "Pass a dtype that the message lists, with `--dtype`.",
        (r"is not supported for quantization method", r"does not support float16\. reason"),
        details=(Detail(r"supported dtypes: \[([\w.,\s]+)\]", "It takes {}."),),
    ),
    Signature(
        "length-beyond-model",
        "The length that was asked for is above what the model's configuration, or the batch limit, allows.",
        "Lower max_model_len, or set the rope scaling that the model's card gives. For the batch limit, raise "
        "max_num_batched_tokens or turn chunked prefill on.",
        (r"is greater than the derived (max_model_len|context_length)", r"is smaller than max_model_len"),
        details=(Detail(r"derived \w+ \([a-z_=]{0,40}(\d+)", "The model allows {}."),),
    ),
    Signature(
        "request-too-long",
        "A request is longer, or has more images or clips, than the engine was started for.",
        "Shorten the prompt or max_tokens, or raise max_model_len or limit_mm_per_prompt.",
        (
            r"maximum context length (is|of) \d",
            r"is longer than the (maximum model|model's context) length",
            r"max_new_tokens`? must be <= \d",
            r"may be provided in one (request|prompt)",
        ),
        details=(Detail(r"length (?:is|of|\() (\d+)", "The limit is {} tokens."),),
        # A server answers it with an error and goes on, so it never hides another failure.
        severity="warning",
    ),
    Signature(
        "option-unknown",
        "The command line lacks an argument, or has an option or a value that this release does not know.",
        "Compare it with `--help`: options are added, renamed and removed between releases.",
        (
            r"error: unrecognized arguments",
            r"error: argument [\w/-]{1,60}: (invalid|expected|not allowed|value)",
            r"error: the following arguments are required",
            r"valueerror: (unrecognized|unknown|invalid) [^\n]{0,100}?(supported values|must be one of)",
            r"valueerror: (unrecognized|unknown|invalid) [^\n]{0,100}?valid options",
            r"keyerror: .invalid tool call parser",
        ),
        details=(Detail(r"arguments?:? (--[\w.-]+)", "The option is {}."),),
    ),
    Signature(
        "config-mismatch",
        "The model's configuration, tokenizer or own code lacks something that the engine reads. Most often "
        "transformers is not a release that both the model and the engine were written for.",
        "Install the transformers that the engine pins, and compare it with transformers_version in config.json.",
        (
            r"config' object has no attribute",
            r"tokenizer\w{0,8}'? (object )?has no attribute",
            r"tokenizer class \w+ does not exist",
            r"did not match any variant of untagged enum",
            r"`rope_scaling` must be a dictionary",
        ),
        details=(Detail(r"(\w+)'? (?:object )?has no attribute '?(\w+)", "{} lacks {}."),),
        symptom=True,
        first_only=True,
    ),
    Signature(
        "setting-refused",
        "The engine, or one of its libraries, refuses this setting or this combination of model, options and device.",
        "Drop or change what the message names, or look for a later release that supports it.",
        (
            r"valueerror: [^\n]{0,200}?" + REFUSAL,
            r"assertionerror: [^\n]{0,200}?" + REFUSAL,
            r"runtimeerror: [^\n]{0,200}?" + REFUSAL,
            r"notimplementederror: [^\n]{0,200}?" + REFUSAL,
            r"value error, [^\n]{0,200}?" + REFUSAL,
            r"validation errors? for \w{1,30}config",
        ),
        details=(MESSAGE,),
        raised_in=SETTINGS_CODE,
        symptom=True,
        first_only=True,
    ),
)
SIGNATURES = tuple(replace(row, logs_only=True) for row in ROWS)
#: The last resort: any failure's message may hold advice.
ADVICE = Signature(
    "message-gives-remedy",
    "The engine, or one of its libraries, stopped at a check of its own, and its message says what to change.",
    "Do as the message says.",
    (
        r"valueerror: " + TWO_LINES + REMEDY,
        r"assertionerror: " + TWO_LINES + REMEDY,
        r"runtimeerror: " + TWO_LINES + REMEDY,
        r"notimplementederror: " + TWO_LINES + REMEDY,
        r"error\]?: [^\n]{0,200}?please (set|export) [a-z]+_\w+=",
    ),
    details=(MESSAGE,),
    symptom=True,
    first_only=True,
    logs_only=True,
)
