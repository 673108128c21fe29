"""Has the model call a function, and gives it the result.

python examples/tool_calls.py [URL]
"""

import json
import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("SPILLOVER_API_KEY", "none"))
model = client.models.list().data[0].id

DEGREES = {"Cairo": 31, "Lima": 19, "Oslo": 4}
parameters = {
    "type": "object",
    "properties": {"city": {"enum": list(DEGREES)}},
    "required": ["city"],
    "additionalProperties": False,
}
tools = [{"type": "function", "function": {"name": "get_temperature", "parameters": parameters}}]
messages = [{"role": "user", "content": "How warm is it in Oslo?"}]

# With "required", a grammar makes even a model that was never taught tools write a valid call.
reply = client.chat.completions.create(
    model=model, messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0
)
message = reply.choices[0].message
(call,) = message.tool_calls
print(call.function.name, call.function.arguments)

# The default model makes little of a result, and may only repeat its call. One that was taught tools answers from it.
city = json.loads(call.function.arguments)["city"]
messages += [message, {"role": "tool", "tool_call_id": call.id, "content": f"It is {DEGREES[city]} °C in {city}."}]
reply = client.chat.completions.create(model=model, messages=messages, max_tokens=32, temperature=0)
print(reply.choices[0].message.content)
