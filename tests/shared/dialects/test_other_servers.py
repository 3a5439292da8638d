"""Another server's field that would change the answer is obeyed or refused."""

import pytest

from baton.shared.dialects import chat, completions
from baton.shared.protocol.constraints import ANY_OBJECT, Constraint
from baton.shared.protocol.errors import ApiError

SCHEMA = {"type": "integer"}


@pytest.fixture(params=["chat", "completions"])
def parse(request):
    if request.param == "chat":
        return lambda fields: chat.parse({"messages": [{"role": "user", "content": "a"}]} | fields)
    return lambda fields: completions.parse({"prompt": "a"} | fields)


def test_other_names_of_a_setting_are_obeyed(parse):
    for theirs, ours in [
        ({"n_predict": 5, "repeat_penalty": 1.1}, {"max_tokens": 5, "repetition_penalty": 1.1}),
        ({"n_predict": -1, "max_tokens": 7, "n_cmpl": 2}, {"max_tokens": 7, "n": 2}),
        ({"n_predict": 7, "max_tokens": 7}, {"max_tokens": 7}),
        ({"max_new_tokens": 5, "min_new_tokens": 2}, {"max_tokens": 5, "min_tokens": 2}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"options": {"num_predict": 3, "seed": 4, "num_ctx": 9}}, {"max_tokens": 3, "seed": 4}),
    ]:
        assert parse(theirs) == parse(ours) != parse({}), theirs


def test_other_ways_to_constrain_an_answer_are_obeyed(parse):
    loose = Constraint("response_format", SCHEMA, strict=False)
    for fields, constraint in [
        ({"json_schema": SCHEMA}, Constraint("json_schema", SCHEMA)),
        ({"json_schema": '{"type": "integer"}'}, Constraint("json_schema", SCHEMA)),
        ({"regex": "a+"}, Constraint("regex", regex="a+")),
        ({"format": "json"}, Constraint("format", ANY_OBJECT)),
        ({"format": SCHEMA}, Constraint("format", SCHEMA)),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, loose),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, loose),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, loose),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, loose),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {}, "strict": True},
                }
            },
            Constraint("response_format", {}),
        ),
    ]:
        assert parse(fields).constraint == constraint


@pytest.mark.parametrize("name", ["grammar", "ebnf", "guided_grammar"])
def test_a_grammar_is_obeyed_under_any_name(parse, name):
    assert parse({name: 'root ::= "a"'}).constraint == Constraint(name, grammar='root ::= "a"')


def test_values_that_ask_for_nothing_pass(parse):
    neutral = {"grammar": "", "mirostat": 0, "mirostat_tau": 5.0, "typical_p": 1.0, "lora": []}
    neutral |= {"dry_multiplier": 0.0, "dry_base": 1.75, "repeat_last_n": 64, "n_predict": -1}
    neutral |= {"cache_prompt": True, "separate_reasoning": True, "keep_alive": "5m", "options": {}}
    assert parse(neutral) == parse({})


def test_the_rest_is_refused_by_name(parse):
    for fields in [
        {"grammar": {"type": "json", "value": {}}},
        {"mirostat": 2},
        {"typical_p": 0.9},
        {"dry_multiplier": 0.8},
        {"xtc_probability": 0.5},
        {"samplers": ["top_k"]},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"repeat_penalty": "high"},
        {"n_predict": 5, "max_tokens": 6},
        {"n_predict": 5, "max_completion_tokens": 6},
        {"stop_regex": "a+"},
        {"lora_path": "adapter"},
        {"regex": "a", "guided_regex": "b"},
        {"tool_prompt": "Use these."},
        {"do_sample": False},
        {"response_format": {"type": "regex", "value": "a"}},
        {"options": {"mirostat": 1}},
        {"options": {"temperature": -1}},
        {"think": False},
        {"format": "yaml"},
    ]:
        with pytest.raises(ApiError, match=(name := next(iter(fields)))) as refusal:
            parse(fields)
        assert (refusal.value.status, refusal.value.param) == (400, name)
