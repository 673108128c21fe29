"""Streams two turns of a chat, and shows how much of each prompt came from the cache.

python examples/chat.py [URL]
"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("SPILLOVER_API_KEY", "none"))
model = client.models.list().data[0].id

messages = []
for question in "Why is the sky blue?", "And why is a sunset red?":
    messages.append({"role": "user", "content": question})
    answer = ""
    for chunk in client.chat.completions.create(
        model=model,
        messages=messages,
        max_tokens=32,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices:
            text = chunk.choices[0].delta.content or ""
            print(text, end="", flush=True)
            answer += text
        else:
            print(f"\n[{chunk.usage.prompt_tokens_details.cached_tokens} of {chunk.usage.prompt_tokens} tokens cached]")
    messages.append({"role": "assistant", "content": answer})
