"""Structured answers and tools with the default model, through the split and clients' SDKs."""

import asyncio
import functools
import json
from typing import Literal

import agents
import anthropic
import jsonschema
import openai
import pydantic
import pydantic_ai
import pytest

from tests.support.models import GRANITE, undated_template
from tests.support.schemas import SCHEMAS, record, text
from tests.support.servers import CHAT


def tool(name, description, **properties):
    function = {"name": name, "description": description, "parameters": record(**properties)}
    return {"type": "function", "function": function}


TOOLS = [
    tool("get_weather", "Get the current weather in a city", city={"type": "string"}),
    tool("get_stock_price", "Get the price of a stock", ticker=text(6)),
]
ASK = {"model": GRANITE, "temperature": 0, "max_tokens": 80}
PARIS = "What is the weather in Paris?"


def user(content):
    return [{"role": "user", "content": content}]


def as_coroutine(function):
    @functools.wraps(function)
    async def call(**arguments):
        return function(**arguments)

    return call


def calls_of(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


@pytest.fixture(scope="module")
def fleet(module_servers, tmp_path_factory):
    """It is greedy by default, so that clients can keep their own defaults."""
    template = undated_template(tmp_path_factory.mktemp("template"))
    flags = "--chat-template", template, "--override-generation-config.temperature=0"
    return module_servers.start("up", "-q", "w8a8", *flags)


@pytest.fixture
def weather(fleet, monkeypatch):
    """Points every SDK at the fleet as its user would. Returns a tool that notes its calls."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{fleet.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", fleet.url)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "none")
    agents.set_tracing_disabled(True)  # Traces would go to OpenAI.

    def get_weather(city: str) -> str:
        """Get the current weather in a city"""
        get_weather.cities.append(city)
        return '{"celsius": 23, "sky": "clear"}'

    get_weather.cities = []
    return get_weather


@pytest.fixture
async def chat(fleet):
    async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key="none") as client:
        yield client.chat.completions


async def test_100_sampled_answers_validate_against_their_schemas(fleet):
    async def sample(question, schema):
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        body = {"messages": user(question), "response_format": shape, "n": 11, "max_tokens": 70}
        choices = (await fleet.ok(CHAT, body | {"temperature": 1, "seed": 0}))["choices"]
        ended = [c["message"]["content"] for c in choices if c["finish_reason"] == "stop"]
        for answer in ended:
            jsonschema.validate(
                json.loads(answer), schema, format_checker=jsonschema.FormatChecker()
            )
        return ended

    answers = await asyncio.gather(*map(sample, SCHEMAS, SCHEMAS.values()))
    assert len(answers) == 10
    assert all(answers)
    assert sum(map(len, answers)) >= 100


async def test_parse_fills_a_pydantic_model(chat):
    class City(pydantic.BaseModel):
        name: str
        continent: Literal["Asia", "Europe"]

    reply = await chat.parse(
        **ASK, messages=user("Name the capital of France."), response_format=City
    )
    assert reply.choices[0].message.parsed == City(name="Paris", continent="Europe")


async def test_a_conversation_calls_a_tool_and_uses_its_result(chat):
    messages = user(PARIS)
    (choice,) = (await chat.create(**ASK, messages=messages, tools=TOOLS)).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert calls_of(choice) == [("get_weather", {"city": "Paris"})]
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id}
    messages += [choice.message, result | {"content": '{"celsius": 23, "sky": "clear"}'}]
    (choice,) = (await chat.create(**ASK, messages=messages, tools=TOOLS)).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert "23" in choice.message.content


async def test_several_calls_are_streamed_in_pieces(chat):
    messages = user("What is the weather in Oslo and in Rome?")
    async with chat.stream(**ASK, messages=messages, tools=TOOLS) as stream:
        kinds = [event.type async for event in stream]
        (choice,) = (await stream.get_final_completion()).choices
    assert calls_of(choice) == [("get_weather", {"city": city}) for city in ("Oslo", "Rome")]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert kinds.count("tool_calls.function.arguments.delta") > 8


async def test_tool_choice_decides_whether_and_what_is_called(chat):
    async def choose(question, **fields):
        return (await chat.create(**ASK | fields, messages=user(question), tools=TOOLS)).choices[0]

    weather = "What is the weather in Oslo and in Rome?"
    assert calls_of(await choose("Hello!", tool_choice="required", parallel_tool_calls=False))
    assert len(calls_of(await choose(weather, parallel_tool_calls=False))) == 1
    named = {"type": "function", "function": {"name": "get_stock_price"}}
    assert [name for name, _ in calls_of(await choose(weather, tool_choice=named))] == [
        "get_stock_price"
    ]
    assert (await choose(weather, tool_choice="none", max_tokens=4)).message.tool_calls is None
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        await choose(weather, tool_choice={"type": "function", "function": {"name": "other"}})


async def test_the_openai_sdk_streams_a_tool_loop_through_responses(weather):
    items, tools = user(PARIS), [{"type": "function", **TOOLS[0]["function"]}]
    async with openai.AsyncOpenAI(_strict_response_validation=True) as client:

        async def respond():
            async with client.responses.stream(model=GRANITE, input=items, tools=tools) as stream:
                return await stream.get_final_response()

        (call,) = (await respond()).output
        result = {"call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
        items += [call, {"type": "function_call_output", **result}]
        response = await respond()
    assert (weather.cities, "23" in response.output_text) == (["Paris"], True)
    assert response.usage.input_tokens_details.cached_tokens > 0


async def test_the_anthropic_sdk_streams_a_tool_loop(weather):
    async with anthropic.AsyncAnthropic(_strict_response_validation=True) as client:
        assert [model.id async for model in client.models.list()] == [GRANITE]
        tools = [anthropic.beta_async_tool(as_coroutine(weather))]
        runner = client.beta.messages.tool_runner(
            model=GRANITE, max_tokens=1024, messages=user(PARIS), tools=tools, stream=True
        )
        call, answer = [await stream.get_final_message() async for stream in runner]
    assert (call.stop_reason, answer.stop_reason) == ("tool_use", "end_turn")
    assert (weather.cities, "23" in answer.content[0].text) == (["Paris"], True)
    assert answer.usage.cache_read_input_tokens > 0


async def test_openai_agents_completes_a_tool_loop(weather):
    agent = agents.Agent(name="Weather", model=GRANITE, tools=[agents.function_tool(weather)])
    config = agents.RunConfig(model_provider=agents.OpenAIProvider())
    result = await agents.Runner.run(agent, PARIS, run_config=config)
    assert (weather.cities, "23" in result.final_output) == (["Paris"], True)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_pydantic_ai_completes_a_tool_loop(weather, provider):
    async with pydantic_ai.Agent(f"{provider}:{GRANITE}", tools=[weather]) as agent:
        result = await agent.run(PARIS)
    assert (weather.cities, "23" in result.output) == (["Paris"], True)
