import pytest

from baton.shared.protocol.messages import Conversation, FunctionCall, Message, ToolCall
from baton.shared.text.deepseek_v32 import DeepseekV32Chat

BEGIN, END = "<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"
USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
TALK = [
    Message("system", "Be brief."),
    Message("user", "1+1?"),
    Message("assistant", "2", reasoning_content="Add them."),
    Message("user", "2+2?"),
]
SO_FAR = f"{BEGIN}Be brief.{USER}1+1?{ASSISTANT}</think>2{END}{USER}2+2?{ASSISTANT}"


def render(messages, **options):
    return DeepseekV32Chat().render(Conversation(messages=messages, chat_template_kwargs=options))


@pytest.mark.parametrize(
    ("options", "ending"),
    [({}, "</think>"), ({"thinking": True}, "<think>"), ({"enable_thinking": True}, "<think>")],
)
def test_only_the_last_question_is_thought_about(options, ending):
    assert render(TALK, **options) == SO_FAR + ending


def test_reasoning_after_the_last_question_is_kept():
    talk = [*TALK, Message("assistant", "4", reasoning="Again.")]
    expected = f"{SO_FAR}<think>Again.</think>4{END}"
    assert render(talk, thinking=True) == expected


def test_calls_are_dsml_and_their_results_share_one_block():
    call = ToolCall(FunctionCall("add", '{"unit": "m", "terms": [2, 2]}'))
    talk = [*TALK, Message("assistant", tool_calls=[call] * 2), *[Message("tool", "4")] * 2]
    invoke = (
        '<@invoke name="add">\n<@parameter name="unit" string="true">m</@parameter>\n'
        '<@parameter name="terms" string="false">[2, 2]</@parameter>\n</@invoke>\n'
    )
    calls = f"\n\n<@function_calls>\n{invoke * 2}</@function_calls>".replace(
        "@", "\uff5cDSML\uff5c"
    )
    results = "\n\n<function_results>\n<result>4</result>\n<result>4</result>\n</function_results>"
    expected = f"{SO_FAR}<think></think>{calls}{END}{results}\n\n<think>"
    assert render(talk, thinking=True) == expected


async def test_the_flag_selects_the_encoding(servers, tiny_of):
    worker = servers.start("serve", tiny_of("deepseek_v32"), "--tokenizer-mode=deepseek_v32")
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "chat_template_kwargs": {"thinking": True},
    }
    text = (await worker.ok("/detokenize", await worker.ok("/tokenize", body)))["prompt"]
    assert text == f"{BEGIN}{USER}Hi{ASSISTANT}<think>"
    assert "blocks of 64 tokens" in worker.log
