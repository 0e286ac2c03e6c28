"""One agent in each framework, as its own docs write it. Only the base URL and the key come from Sparring."""

import json
import os

# None of them may report to its makers.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}

import agents
import anthropic
import openai
import pydantic_ai
import smolagents
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.server.helpers import NUMBERS, TOOLS, user

ADDED = []


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    ADDED.append((a, b))
    return a + b


def with_openai(prompt, base_url, api_key):
    client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), user(prompt)
    while True:
        reply = client.chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = add(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


def with_anthropic(prompt, base_url, api_key):
    client, messages = anthropic.Anthropic(base_url=base_url, api_key=api_key), user(prompt)
    tools = [{"name": "add", "description": "Add two numbers.", "input_schema": NUMBERS}]
    while True:
        with client.messages.stream(model="m", max_tokens=128_000, messages=messages, tools=tools) as stream:
            reply = stream.get_final_message()
        if reply.stop_reason != "tool_use":
            return reply.content[0].text
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": x.id, "content": str(add(**x.input))} for x in calls]
        messages += [{"role": "assistant", "content": reply.content}, *user(results)]


async def with_agents_sdk(prompt, base_url, api_key):
    agent = agents.Agent(name="Adder", instructions="Add.", tools=[agents.function_tool(add)])
    config = agents.RunConfig(model_provider=agents.OpenAIProvider(base_url=base_url, api_key=api_key))
    return (await agents.Runner.run(agent, prompt, run_config=config)).final_output


def with_langgraph(prompt, base_url, api_key):
    model = ChatOpenAI(model="m", base_url=base_url, api_key=api_key).bind_tools([add])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([add]))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return graph.compile().invoke({"messages": user(prompt)})["messages"][-1].content


async def with_pydantic_ai(prompt, base_url, api_key):
    model = OpenAIResponsesModel("m", provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    return (await pydantic_ai.Agent(model, instructions="Add.", tools=[add]).run(prompt)).output


def with_smolagents(prompt, base_url, api_key):
    model = smolagents.OpenAIModel(model_id="m", api_base=base_url, api_key=api_key)
    return str(smolagents.ToolCallingAgent(tools=[smolagents.tool(add)], model=model, verbosity_level=-1).run(prompt))
