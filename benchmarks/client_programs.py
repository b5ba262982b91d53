"""One task as each client library's own guide would write it, with that library's defaults.

Each program asks for the weather, lets the model call a tool, and returns a typed answer. It finds
the server by OPENAI_BASE_URL. `tests/server/test_clients.py` runs them too.
"""

import asyncio
from collections.abc import Callable

from pydantic import BaseModel

MODEL = "local"
INSTRUCTIONS = "Use get_weather to find the weather. Then report the city and its temperature."
# Libraries that would otherwise send traces to their makers.
NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
NO_TRACING |= {"LANGCHAIN_TRACING_V2": "false", "LANGSMITH_TRACING_V2": "false"}

_RUNNER = asyncio.Runner()  # one loop for all, since the libraries keep their connections

Tool = Callable[..., str]


class Report(BaseModel):
    city: str
    celsius: int


class get_weather(BaseModel):
    """Get the current weather in a city."""

    city: str


def openai_chat(question: str, tool: Tool) -> Report:
    import openai

    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]
    request = {"model": MODEL, "tools": [openai.pydantic_function_tool(get_weather)]}
    with openai.OpenAI() as client:
        message = client.chat.completions.parse(messages=messages, **request).choices[0].message
        messages.append(message)
        for call in message.tool_calls or ():
            result = tool(call.function.parsed_arguments.city)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        answer = client.chat.completions.parse(messages=messages, response_format=Report, **request)
    return answer.choices[0].message.parsed


def openai_responses(question: str, tool: Tool) -> Report:
    import openai

    request = {"model": MODEL, "instructions": INSTRUCTIONS}
    request["tools"] = [openai.pydantic_function_tool(get_weather)]
    with openai.OpenAI() as client:
        first = client.responses.parse(input=question, **request)
        results = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": tool(item.parsed_arguments.city),
            }
            for item in first.output
            if item.type == "function_call"
        ]
        with client.responses.stream(
            input=results, previous_response_id=first.id, text_format=Report, **request
        ) as stream:
            return stream.get_final_response().output_parsed


def agents_sdk(question: str, tool: Tool, streamed: bool = False) -> Report:
    from agents import Agent, Runner, function_tool

    agent = Agent(
        "Weather", instructions=INSTRUCTIONS, tools=[function_tool(tool)], output_type=Report
    )

    async def run() -> Report:
        if not streamed:
            return (await Runner.run(agent, question)).final_output
        result = Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return _RUNNER.run(run())


def pydantic_ai(question: str, tool: Tool, provider: str = "openai") -> Report:
    from pydantic_ai import Agent

    agent = Agent(
        f"{provider}:{MODEL}", instructions=INSTRUCTIONS, tools=[tool], output_type=Report
    )
    return _RUNNER.run(agent.run(question)).output


def langchain(question: str, tool: Tool) -> Report:
    from langchain.agents import create_agent

    agent = create_agent(
        f"openai:{MODEL}", [tool], system_prompt=INSTRUCTIONS, response_format=Report
    )
    return agent.invoke({"messages": [{"role": "user", "content": question}]})[
        "structured_response"
    ]


PROGRAMS: dict[str, Callable[[str, Tool], Report]] = {
    "openai, chat": openai_chat,
    "openai, responses": openai_responses,
    "Agents SDK": agents_sdk,
    "Agents SDK, streamed": lambda *task: agents_sdk(*task, streamed=True),
    "Pydantic AI": pydantic_ai,
    "Pydantic AI, chat": lambda *task: pydantic_ai(*task, provider="openai-chat"),
    "LangChain": langchain,
}


def round_trip(program: str, city: str, celsius: int) -> tuple[list[str], Report]:
    """The cities that the tool was asked about, and the answer."""
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return f"It is {celsius} degrees Celsius in {city}."

    return asked, PROGRAMS[program](f"What is the weather in {city}?", get_weather)
