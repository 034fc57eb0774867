"""Request, suite and task builders for the tests of SDK calls made by an app."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai

import evalkit as ek

CLAUDE_MODEL = "claude-haiku-4-5"
OPENAI_MODEL = "gpt-4o-mini"


def build_request_body(text, model=CLAUDE_MODEL, **extra_fields):
    return {"model": model, "messages": [{"role": "user", "content": text}], **extra_fields}


def send_message(client, text):
    return client.messages.create(**build_request_body(text, max_tokens=100)).content[0].text


def build_echo_suite(case_count, task, scorers=None, **options):
    cases = [
        {"id": f"c{i}", "input": f"question {i}", "expected": f"question {i}"}
        for i in range(case_count)
    ]
    return ek.Suite(cases, task, scorers or [ek.exact()], **options)


def build_tasks_by_call_style():  # noqa: C901 (one nested function per call style)
    """Return a dict from function name to task. Each task calls an SDK in a different way."""
    anthropic_client = anthropic.Anthropic()
    openai_client = openai.OpenAI(api_key="dummy")

    async def call_async_httpx(input):
        async with anthropic.AsyncAnthropic() as client:
            message = await client.messages.create(**build_request_body(input, max_tokens=99))
            return message.content[0].text

    async def stream_async_aiohttp(input):
        client = anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient())
        async with (
            client,
            client.messages.stream(**build_request_body(input, max_tokens=99)) as stream,
        ):
            return await stream.get_final_message()

    async def call_blocking_in_coroutine(input):
        return send_message(anthropic_client, input)

    def call_in_thread_pool(input):
        with ThreadPoolExecutor(2) as pool:
            return pool.submit(send_message, anthropic_client, input).result()

    async def call_in_pool_blocking_loop(input):
        return call_in_thread_pool(input)

    async def run_second_loop_blocking_first(input):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call_on_new_event_loop, input).result()

    def stream_chat(input):
        text = ""
        for chunk in openai_client.chat.completions.create(
            **build_request_body(input, OPENAI_MODEL, stream=True)
        ):
            text += chunk.choices[0].delta.content or ""
        return text

    def close_chat_stream_at_finish_reason(input):
        with openai_client.chat.completions.create(
            **build_request_body(input, OPENAI_MODEL, stream=True)
        ) as stream:
            next(chunk for chunk in stream if chunk.choices[0].finish_reason)
        return input

    def call_responses_api(input):
        messages = [{"role": "user", "content": input}]
        return openai_client.responses.create(model=OPENAI_MODEL, input=messages).output_text

    def call_and_report_usage(input):
        reply = anthropic_client.messages.create(**build_request_body(input, max_tokens=99))
        return {"output": input, "model": reply.model, "usage": reply.usage.model_dump()}

    def call_on_new_event_loop(input):
        return asyncio.run(call_async_httpx(input))

    def return_message(input):
        return anthropic_client.messages.create(**build_request_body(input, max_tokens=99))

    def return_completion(input):
        return openai_client.chat.completions.create(**build_request_body(input, OPENAI_MODEL))

    def return_response(input):
        return openai_client.responses.create(
            model=OPENAI_MODEL, input=build_request_body(input)["messages"]
        )

    def yield_chunks(input):
        for chunk in openai_client.chat.completions.create(
            **build_request_body(input, OPENAI_MODEL, stream=True)
        ):
            yield chunk.choices[0].delta.content

    async def yield_chunks_async(input):
        client = anthropic.AsyncAnthropic()
        async with (
            client,
            client.messages.stream(**build_request_body(input, max_tokens=99)) as stream,
        ):
            async for text in stream.text_stream:
                yield text

    return locals()
