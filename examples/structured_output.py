"""Gets an answer as a pydantic object, and another as one of a few words.

python examples/structured_output.py [URL]
"""

import os
import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("SPILLOVER_API_KEY", "none"))
model = client.models.list().data[0].id


class Capital(BaseModel):
    city: str = Field(max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


question = [{"role": "user", "content": "Give the capital of France and its continent, as JSON."}]
reply = client.chat.completions.parse(model=model, messages=question, response_format=Capital, temperature=0)
print(repr(reply.choices[0].message.parsed))

question = [{"role": "user", "content": "What colour is grass?"}]
choice = {"choice": ["Red", "Green", "Blue"]}
reply = client.chat.completions.create(model=model, messages=question, temperature=0, extra_body=choice)
print(reply.choices[0].message.content)
