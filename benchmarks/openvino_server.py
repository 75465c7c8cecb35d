"""OpenVINO GenAI's continuous batching behind the completions route, so that one client times everything.

It runs in an environment of its own, which peers.example.toml describes. Prompts and answers are token ids,
so this peer pays for no tokenizer.
"""

import argparse
import asyncio
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from aiohttp import web

Tokens = asyncio.Queue[list[int]]  # what each step adds to an answer; an empty list ends it


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.openvino_server", description=__doc__)
    add = parser.add_argument
    add("folder", help="from `optimum-cli export openvino`")
    add("--port", type=int, required=True)
    add("--step-tokens", type=int, default=256, help="the most tokens in one step (default: %(default)s)")
    add("--cache-gb", type=int, default=2, help="for KV (default: %(default)s)")
    add("--draft", metavar="FOLDER", help="an exported draft model")
    add("--draft-tokens", type=int, default=3, help="drafted in each step (default: %(default)s)")
    add("--properties", type=json.loads, default={}, metavar="JSON", help="for the CPU plugin")
    add("--draft-properties", type=json.loads, default={}, metavar="JSON", help="the same, for the draft")
    return parser


class Batcher:
    """Steps the pipeline on a thread of its own, for as long as any request is unfinished."""

    def __init__(self, options: argparse.Namespace) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = options.cache_gb
        scheduler.max_num_batched_tokens = options.step_tokens
        properties = dict(options.properties)
        self._speculation = {"num_assistant_tokens": options.draft_tokens} if options.draft else {}
        if options.draft:
            properties["draft_model"] = genai.draft_model(options.draft, "CPU", **options.draft_properties)
        self._pipeline = genai.ContinuousBatchingPipeline(options.folder, scheduler, "CPU", properties)
        self._waiting = asyncio.Queue[tuple[dict[str, Any], Tokens]]()
        self._request_ids = itertools.count()

    def submit(self, body: dict[str, Any]) -> Tokens:
        tokens: Tokens = asyncio.Queue()
        self._waiting.put_nowait((body, tokens))
        return tokens

    def _admit(self, body: dict[str, Any]) -> Any:
        config = genai.GenerationConfig(
            max_new_tokens=body["max_tokens"], ignore_eos=body["ignore_eos"], **self._speculation
        )
        if body["temperature"]:
            config.do_sample, config.temperature, config.top_p = True, body["temperature"], body["top_p"]
        prompt = openvino.Tensor(np.array([body["prompt"]], np.int64))
        return self._pipeline.add_request(next(self._request_ids), prompt, config)

    async def run(self) -> None:
        running: dict[Tokens, Any] = {}
        with ThreadPoolExecutor(1) as thread:
            while True:
                while not (running and self._waiting.empty()):
                    body, tokens = await self._waiting.get()
                    running[tokens] = self._admit(body)
                await asyncio.wrap_future(thread.submit(self._pipeline.step))
                for tokens, handle in list(running.items()):
                    while handle.can_read():
                        if ids := [
                            each for output in handle.read().values() for each in output.generated_ids
                        ]:
                            tokens.put_nowait(ids)
                    if handle.get_status() != genai.GenerationStatus.RUNNING:
                        tokens.put_nowait([])
                        del running[tokens]


def _event(**fields: object) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


async def _serve(options: argparse.Namespace) -> None:
    batcher = Batcher(options)

    async def list_models(_: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": options.folder}]})

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        tokens, count = batcher.submit(body), 0
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while ids := await tokens.get():
            count += len(ids)
            await response.write(_event(choices=[{"token_ids": ids}]))
        await response.write(_event(usage={"prompt_tokens": len(body["prompt"]), "completion_tokens": count}))
        return response

    app = web.Application()
    app.add_routes([web.get("/v1/models", list_models), web.post("/v1/completions", complete)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", options.port).start()
    await batcher.run()  # a step that fails ends the process, so that the client does not wait for ever


if __name__ == "__main__":
    asyncio.run(_serve(_parser().parse_args()))
