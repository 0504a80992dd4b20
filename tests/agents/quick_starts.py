"""One tool loop in each client's usual way. Usage: quick_starts.py NAME MODEL

The environment has each client's base URL and key. It prints the calls and the answer as JSON.
"""

import asyncio
import json
import sys

QUESTION = "What is the weather in Paris?"
INSTRUCTIONS = "You are a helpful assistant. Use the tools to answer."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The city's name."}},
    "required": ["city"],
}
FUNCTION = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": SCHEMA,
}
MOST_TURNS = 5
asked = []


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    asked.append(city)
    return f"It is 23 degrees and sunny in {city}."


def openai_chat(model):
    from openai import OpenAI

    client, messages = OpenAI(), [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": FUNCTION}]
    for _ in range(MOST_TURNS):
        completion = client.chat.completions.create(model=model, messages=messages, tools=tools)
        messages.append(message := completion.choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def openai_responses(model):
    from openai import OpenAI

    client, items = OpenAI(), [{"role": "user", "content": QUESTION}]
    for _ in range(MOST_TURNS):
        tools = [{"type": "function"} | FUNCTION]
        response = client.responses.create(model=model, input=items, tools=tools)
        items += response.output
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            break
        for call in calls:
            result = get_weather(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    return response.output_text


def anthropic_messages(model):
    from anthropic import Anthropic, beta_tool

    runner = Anthropic().beta.messages.tool_runner(
        model=model,
        max_tokens=1024,
        tools=[beta_tool(get_weather)],
        messages=[{"role": "user", "content": QUESTION}],
        max_iterations=MOST_TURNS,
    )
    return runner.until_done().content[0].text


def _langchain(model):
    from langchain.agents import create_agent

    agent = create_agent(model=model, tools=[get_weather], system_prompt=INSTRUCTIONS)
    return agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text


def langchain_openai(model):
    return _langchain(f"openai:{model}")


def langchain_anthropic(model):
    return _langchain(f"anthropic:{model}")


def openai_agents(model):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    tools = [function_tool(get_weather)]
    agent = Agent(name="Assistant", instructions=INSTRUCTIONS, model=f"openai/{model}", tools=tools)

    async def streamed():
        result = Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(streamed())


def _pydantic_ai(model):
    from pydantic_ai import Agent

    return Agent(model, instructions=INSTRUCTIONS, tools=[get_weather]).run_sync(QUESTION).output


def pydantic_ai_chat(model):
    return _pydantic_ai(f"openai-chat:{model}")


def pydantic_ai_responses(model):
    return _pydantic_ai(f"openai-responses:{model}")


def pydantic_ai_anthropic(model):
    return _pydantic_ai(f"anthropic:{model}")


LOOPS = {
    each.__name__: each
    for each in (
        *(openai_chat, openai_responses, anthropic_messages, langchain_openai, langchain_anthropic),
        *(openai_agents, pydantic_ai_chat, pydantic_ai_responses, pydantic_ai_anthropic),
    )
}

if __name__ == "__main__":
    answer = LOOPS[sys.argv[1]](sys.argv[2])
    print(json.dumps({"asked": asked, "answer": answer}))
