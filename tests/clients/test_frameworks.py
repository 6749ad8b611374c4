"""Libraries that build agents on the makers' packages."""

import asyncio
import functools
import operator

import agents
import instructor
import litellm
import pydantic_ai
import pytest
from clients.errands import ABOUT_ADA, ABOUT_WEATHER, ADA, DEGREES, MODEL, TOO_LONG, Person
from langchain_core.exceptions import ContextOverflowError
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from support.serving import user

pytestmark = pytest.mark.usefixtures("server")


def run_openai_agent(prompt, streamed, **settings):
    agent = agents.Agent(name="Assistant", **settings)
    if not streamed:
        return agents.Runner.run_sync(agent, prompt).final_output

    async def follow():
        run = agents.Runner.run_streamed(agent, prompt)
        assert "message_output_created" in [getattr(event, "name", None) async for event in run.stream_events()]
        return run.final_output

    return asyncio.get_event_loop().run_until_complete(follow())


def test_openai_agents_with_an_output_type(streamed):
    assert run_openai_agent(ABOUT_ADA, streamed, output_type=Person) == ADA


def test_openai_agents_with_a_tool(streamed, get_weather):
    assert DEGREES in run_openai_agent(ABOUT_WEATHER, streamed, tools=[agents.function_tool(get_weather)])


@pytest.fixture(params=["openai", "openai-chat", "anthropic"])
def run_pydantic_agent(request, streamed):
    def run(prompt, **settings):
        agent = pydantic_ai.Agent(f"{request.param}:{MODEL}", **settings)
        return agent.run_stream_sync(prompt).get_output() if streamed else agent.run_sync(prompt).output

    return run


def test_pydantic_ai_with_an_output_type(run_pydantic_agent):
    assert run_pydantic_agent(ABOUT_ADA, output_type=Person) == ADA


def test_pydantic_ai_with_a_tool(run_pydantic_agent, get_weather):
    assert DEGREES in run_pydantic_agent(ABOUT_WEATHER, tools=[get_weather])


def test_instructor():
    client = instructor.from_provider(f"openai/{MODEL}")
    assert client.create(response_model=Person, messages=user(ABOUT_ADA)).model_dump() == ADA.model_dump()


def test_instructor_sees_an_object_grow():
    client = instructor.from_provider(f"openai/{MODEL}")
    *parts, last = client.create_partial(response_model=Person, messages=user(ABOUT_ADA))
    assert last.model_dump() == ADA.model_dump()
    assert any(part.name and part.birth_year is None for part in parts)


def test_langchain_with_structured_output(streamed):
    model = ChatOpenAI(model=MODEL).with_structured_output(Person)
    assert (list(model.stream(ABOUT_ADA))[-1] if streamed else model.invoke(ABOUT_ADA)) == ADA


def test_langchain_with_a_tool(streamed, get_weather):
    weather = tool(get_weather)
    model = ChatOpenAI(model=MODEL).bind_tools([weather])

    def ask(messages):
        return functools.reduce(operator.add, model.stream(messages)) if streamed else model.invoke(messages)

    message = ask(user(ABOUT_WEATHER))
    (call,) = message.tool_calls
    assert DEGREES in ask([*user(ABOUT_WEATHER), message, weather.invoke(call)]).text


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_knows_an_overflow(streamed, use_responses_api):
    model = ChatOpenAI(model=MODEL, use_responses_api=use_responses_api)
    with pytest.raises(ContextOverflowError):
        list(model.stream(TOO_LONG)) if streamed else model.invoke(TOO_LONG)


@pytest.mark.filterwarnings("ignore:.*ReadOnly")  # pydantic's, about types of litellm
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_litellm_knows_an_overflow(streamed, provider):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(f"{provider}/{MODEL}", user(TOO_LONG), stream=streamed)
