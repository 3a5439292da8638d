"""The released routes, request fields, keys of JSON flags and environment variables."""

COMMON_ROUTES = [
    "POST /v1/completions",
    "POST /v1/chat/completions",
    "POST /tokenize",
    "POST /detokenize",
    "GET /v1/models",
    "GET /health",
    "GET /metrics",
    "GET /version",
]
ROUTES = {
    "router": [
        *COMMON_ROUTES,
        "GET /",
        "GET /healthcheck",
        "GET /workers",
        "POST /workers",
        "PATCH /workers/{id}",
        "DELETE /workers/{id}",
    ],
    "decode": [*COMMON_ROUTES, "DELETE /leases/{lease}"],
}

ENVIRONMENT = [
    "BATON_CACHE_DIR",
    "XDG_CACHE_HOME",
    "VLLM_API_KEY",
    "OPENAI_API_KEY",
    "MAX_PREFILL_NUM",
    "VLLM_HOST_IP",
    "RAY_ADDRESS",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
]

# Together, the values of a flag hold each of its keys and each named choice.
JSON_FLAGS = {
    "--kv-transfer-config": [
        {
            "kv_role": "kv_producer",
            "kv_connector": "ZmqConnector",
            "kv_port": 0,
            "kv_connector_extra_config": {
                "lease_seconds": 30,
                "timeout_seconds": 10,
                "public_port": 8100,
                "curve_key_file": "kv.key",
            },
        },
        {"kv_role": "kv_consumer", "kv_connector": "NixlConnector"},
        {"kv_role": "kv_both"},
    ],
    "--speculative-config": [
        {
            "method": "ngram",
            "num_speculative_tokens": 4,
            "prompt_lookup_min": 2,
            "prompt_lookup_max": 8,
        },
        {"method": "mtp"},
        {"method": "deepseek_mtp"},
    ],
    "--eplb-config": [
        {
            "window_size": 32,
            "step_interval": 32,
            "num_redundant_experts": 2,
            "async": True,
            "use_async": True,
            "log_balancedness": True,
        }
    ],
    "--additional-config": [{"expert_tensor_parallel_size": 1, "ascend_scheduler_config": {}}],
}
# The keys of --override-generation-config. A worker checks them only once it has its model.
GENERATION_CONFIG = {
    "temperature": 0,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "max_new_tokens": 4,
}

MODEL = "released"
SCHEMA = {"enum": [7]}
TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "Takes a seven.",
        "parameters": {
            "type": "object",
            "properties": {"x": SCHEMA},
            "required": ["x"],
            "additionalProperties": False,
        },
        "strict": True,
    },
}
NAMED_TOOL = {"type": "function", "function": {"name": "f"}}
PROMPT = {"prompt": "Once upon a time"}
MESSAGES = {"messages": [{"role": "user", "content": "Hello"}]}

# Valid bodies that together hold every request field. An answer takes one constraint at a time.
_GENERATION = [
    {
        "model": MODEL,
        "max_tokens": 2,
        "max_completion_tokens": 2,
        "min_tokens": 1,
        "n": 2,
        "seed": 1,
        "temperature": 0.5,
        "top_k": 5,
        "top_p": 0.9,
        "min_p": 0.1,
        "presence_penalty": 0.1,
        "frequency_penalty": 0.1,
        "repetition_penalty": 1.1,
        "logit_bias": {"5": 1},
        "stop": ["never"],
        "stop_token_ids": [5],
        "include_stop_str_in_output": True,
        "ignore_eos": True,
        "skip_special_tokens": False,
        "add_special_tokens": False,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "return_token_ids": True,
        "prompt_logprobs": 1,
        "cache_salt": "salt",
    },
    {"stop": "never", "response_format": {"type": "text"}},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"structured_outputs": {"json": SCHEMA}},
    {"structured_outputs": {"json_object": True}},
    {"structured_outputs": {"regex": "a+"}},
    {"structured_outputs": {"choice": ["a", "b"]}},
    {"guided_json": SCHEMA},
    {"guided_regex": "a+"},
    {"guided_choice": ["a", "b"]},
]
_CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "name": "a", "content": [{"type": "text", "text": "Hello"}]},
        {
            "role": "assistant",
            "reasoning": "Hm.",
            "reasoning_content": "Hm.",
            "tool_calls": [
                {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
            ],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
    ],
    "add_generation_prompt": True,
    "chat_template_kwargs": {"thinking": False},
    "logprobs": True,
    "top_logprobs": 1,
    "tools": [TOOL],
    "tool_choice": NAMED_TOOL,
    "parallel_tool_calls": False,
    "include_reasoning": False,
}
REQUESTS = {
    "/v1/completions": [
        *(PROMPT | fields for fields in _GENERATION),
        PROMPT | {"echo": True, "logprobs": 1},
        *({"prompt": prompt} for prompt in ([5, 6], ["a", "b"], [[5], [6]])),
    ],
    "/v1/chat/completions": [
        *(MESSAGES | fields for fields in _GENERATION),
        _CHAT,
        *(MESSAGES | {"tools": [TOOL], "tool_choice": c} for c in ("none", "auto", "required")),
    ],
    "/tokenize": [
        PROMPT | {"model": MODEL, "add_special_tokens": False},
        MESSAGES | {"add_generation_prompt": False, "chat_template_kwargs": {}, "tools": [TOOL]},
    ],
    "/detokenize": [{"model": MODEL, "tokens": [5, 6]}],
}
# The keys inside these fields are the client's own.
FREE_FORM = {"schema", "json", "guided_json", "parameters", "chat_template_kwargs", "logit_bias"}

# The release lacks these fields and refuses them, because ignoring one would change the answer.
NEVER_IGNORED = [
    "allowed_token_ids",
    "audio",
    "bad_words",
    "best_of",
    "chat_template",
    "continue_final_message",
    "documents",
    "echo",
    "function_call",
    "functions",
    "guided_grammar",
    "guided_whitespace_pattern",
    "logits_processors",
    "logprob_token_ids",
    "modalities",
    "priority",
    "prompt_embeds",
    "reasoning_effort",
    "repetition_detection",
    "return_tokens_as_token_ids",
    "structural_tag",
    "suffix",
    "thinking_token_budget",
    "truncate_prompt_tokens",
    "use_beam_search",
    "vllm_xargs",
    "web_search_options",
]
