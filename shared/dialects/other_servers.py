"""The fields that llama.cpp, SGLang, TGI and Ollama add to a request.

A client that was written for one of them must not get another answer than it asked for, so each
field that would change the answer is obeyed or refused. Fields that only tune one of the refused
samplers, such as `mirostat_tau`, do nothing on their own and are ignored.
"""

from typing import Any

from baton.shared.protocol.body import Body, convert
from baton.shared.protocol.errors import ApiError

# Other names of Baton's own fields.
_SYNONYMS = {
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens"), "max_tokens"),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), "thinking_token_budget"),
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "no_stop_trim": "include_stop_str_in_output",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
}
_NO_LIMIT = (-1, -2)  # as a number of tokens

# Fields that Baton lacks, each with its values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # llama.cpp
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (1,)),
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "xtc_probability"), (0,)),
    **dict.fromkeys(("n_indent", "n_probs"), (0,)),
    **dict.fromkeys(("t_max_predict_ms", "top_n_sigma"), (0, -1)),
    **dict.fromkeys(("adaptive_target", "reasoning_budget"), (-1,)),
    "reasoning_budget_message": ("",),
    **dict.fromkeys(("grammar_triggers", "lora", "response_fields", "samplers"), ([],)),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs"), (False,)),
    "generation_prompt": ("",),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    # SGLang
    **dict.fromkeys(("custom_logit_processor", "lora_path", "stop_regex"), ("", [])),
    **dict.fromkeys(("custom_params", "sampling_params", "session_params"), ({},)),
    "return_hidden_states": (False,),
    "input_ids": (),
    "separate_reasoning": (True,),
    # TGI
    **dict.fromkeys(("adapter_id", "guideline", "tool_prompt"), ("",)),
    **dict.fromkeys(("return_full_text", "top_n_tokens", "truncate"), (False,)),
    "parameters": ({},),
    "watermark": (False, {}, {"enabled": False}),
    # Ollama
    **dict.fromkeys(("context", "images"), ([],)),
    **dict.fromkeys(("system", "template"), ("",)),
    **dict.fromkeys(("think", "thinking", "enable_thinking"), ()),
    "raw": (False,),
    "reasoning": ({},),
}


def translated(body: Body) -> tuple[Body, dict[str, str]]:
    """The body in Baton's own fields, and the client's name for each field that was renamed."""
    options = convert(body.get("options", {}), dict[str, Any], "options")  # Ollama's
    given = {name: (name, body[name]) for name in body.keys() & _SYNONYMS.keys()}
    given |= {f"options.{name}": (name, v) for name, v in options.items() if v is not None}
    if given:
        body = dict(body)
    renamed: dict[str, str] = {}
    for path, (name, value) in sorted(given.items()):
        own = _SYNONYMS.get(name, name)
        if own == "max_tokens" and value in _NO_LIMIT:
            continue
        if name == "max_new_tokens" and body.keys() & {"max_tokens", "max_completion_tokens"}:
            continue  # On their OpenAI routes, TGI and SGLang too go by the latter.
        rival = "max_completion_tokens" if own == "max_tokens" else own
        for field in (own, rival):
            if body.get(field, value) != value:
                message = f"{path} contradicts {renamed.get(field, field)}. Keep one."
                raise ApiError(message, path.partition(".")[0])
        body[own], renamed[own] = value, path
    _check_sampling(body)
    return body, renamed


def _check_sampling(body: Body) -> None:
    """Refuses the fields that change the answer only together with others."""
    penalized = body.get("repetition_penalty", 1) != 1 or any(
        body.get(name) for name in ("presence_penalty", "frequency_penalty")
    )
    if penalized and body.get("repeat_last_n", -1) != -1:
        message = "repeat_last_n is not supported. Penalties count every token, as with -1."
        raise ApiError(message, "repeat_last_n")
    if body.get("do_sample", True) is False and body.get("temperature") != 0:
        raise ApiError("do_sample is not supported. Set temperature to 0.", "do_sample")
