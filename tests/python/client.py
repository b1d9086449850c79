"""Uses the proxy at the given address as the official client does, and prints what it got."""

import json
import sys

import openai
from openai.types.chat import ChatCompletionMessageParam

client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="key", max_retries=0)
messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": "hi"}]


def streamed_chat(n: int) -> str:
    chunks = client.chat.completions.create(model="m", messages=messages, stream=True, n=n)
    try:
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    except openai.APIError as error:
        return f"error: {error.code}"


def streamed_completion() -> str:
    chunks = client.completions.create(model="m", prompt="hi\n", max_tokens=99, stream=True)
    return "".join(chunk.choices[0].text for chunk in chunks)


answers = [
    streamed_chat(2),
    streamed_chat(1),
    streamed_completion(),
    client.chat.completions.create(model="m", messages=messages).choices[0].message.content,
    client.completions.create(model="m", prompt="hi\n", max_tokens=99).choices[0].text,
    client.models.list().data[0].id,
]
print(json.dumps(answers))
