"""Each client asks three questions in one conversation, and the default model calls a tool for each."""

import asyncio
import json

import agents
import anthropic
import litellm
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

KEY = "sesame"
DEGREES = {"Paris": "23", "Oslo": "11", "Lima": "19"}
QUESTIONS = [f"What is the weather in {city}?" for city in DEGREES]
SETTINGS = {"temperature": 0, "max_tokens": 60}
DESCRIPTION = "Get the current weather in a city."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


async def with_openai_agents(server, tool, stream, kind=agents.OpenAIResponsesModel):
    model = kind(server.model, openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY))
    settings = agents.ModelSettings(**SETTINGS)
    agent = agents.Agent("Helper", model=model, model_settings=settings, tools=[agents.function_tool(tool)])
    history = []
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        if stream:
            result = agents.Runner.run_streamed(agent, history)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, history)
        history = result.to_input_list()
        yield result.final_output


def with_openai_agents_on_chat(server, tool, stream):
    return with_openai_agents(server, tool, stream, agents.OpenAIChatCompletionsModel)


async def with_pydantic_ai(server, tool, stream):
    model = OpenAIChatModel(server.model, provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key=KEY))
    agent, history = pydantic_ai.Agent(model, tools=[tool], model_settings=SETTINGS), []
    for question in QUESTIONS:
        if stream:
            async with agent.run_stream(question, message_history=history) as result:
                yield await result.get_output()
        else:
            result = await agent.run(question, message_history=history)
            yield result.output
        history = result.all_messages()


def langchain_model(server, **settings):
    return ChatOpenAI(model=server.model, base_url=f"{server.url}/v1", api_key=KEY, **SETTINGS | settings)


async def with_langchain(server, tool, stream):
    agent, history = create_agent(langchain_model(server, streaming=stream), [tool]), []
    for question in QUESTIONS:
        history = (await agent.ainvoke({"messages": [*history, ("user", question)]}))["messages"]
        yield history[-1].content


def litellm_reply(server, messages, **fields):
    place = {"model": f"openai/{server.model}", "api_base": f"{server.url}/v1", "api_key": KEY}
    return litellm.completion(messages=messages, **place, **SETTINGS, **fields)


async def with_litellm(server, tool, stream):
    function, history = {"name": tool.__name__, "description": DESCRIPTION, "parameters": CITY}, []
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        for _ in range(4):
            reply = litellm_reply(
                server, history, tools=[{"type": "function", "function": function}], stream=stream
            )
            message = (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message
            history.append(message)
            for call in message.tool_calls or ():
                result = tool(**json.loads(call.function.arguments))
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})
            if not message.tool_calls:
                break
        yield message.content


async def with_anthropic(server, tool, stream):
    client, history = anthropic.Anthropic(base_url=server.url, api_key=KEY), []
    asked = {
        "model": server.model,
        "messages": history,
        "tools": [{"name": tool.__name__, "description": DESCRIPTION, "input_schema": CITY}],
    }
    settings = {"max_tokens": SETTINGS["max_tokens"], "extra_body": {"temperature": 0}}
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        for _ in range(4):
            if stream:
                with client.messages.stream(**asked, **settings) as events:
                    message = events.get_final_message()
            else:
                message = client.messages.create(**asked, **settings)
            anthropic.types.Message.model_validate(message.to_dict())
            length = message.usage.input_tokens + message.usage.cache_read_input_tokens
            assert client.messages.count_tokens(**asked).input_tokens == length
            history.append({"role": "assistant", "content": message.content})
            if message.stop_reason != "tool_use":
                break
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": tool(**block.input)}
                for block in message.content
                if block.type == "tool_use"
            ]
            history.append({"role": "user", "content": results})
        yield message.content[-1].text


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "client",
    [
        with_openai_agents,
        with_openai_agents_on_chat,
        with_pydantic_ai,
        with_langchain,
        with_litellm,
        with_anthropic,
    ],
)
def test_a_tool_loop_of_three_turns_finishes(default_server, client, stream):
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city.title())
        return f"Cloudy, {DEGREES[city.title()]} degrees"

    async def converse():
        return [answer async for answer in client(default_server, get_weather, stream)]

    answers = asyncio.run(converse())
    assert asked == list(DEGREES), answers
    assert all(degrees in answer for degrees, answer in zip(DEGREES.values(), answers, strict=True)), answers


def test_clients_know_a_prompt_that_is_too_long(default_server):
    messages = [{"role": "user", "content": "word " * 9000}]
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm_reply(default_server, messages)
    with pytest.raises(ContextOverflowError):
        langchain_model(default_server).invoke(messages)
