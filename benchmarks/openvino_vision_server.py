"""OpenVINO behind the chat route, for the `images` measure. It gives a chat's first token, and no more.

OpenVINO GenAI does not run SmolVLM, so this uses Optimum Intel, in the environment that peers.example.toml
describes. As for the other servers, the time includes decoding and resizing the image.
"""

import argparse
import json
from typing import Any

from aiohttp import web
from optimum.intel import OVModelForVisualCausalLM  # type: ignore[import-not-found]
from transformers import AutoProcessor


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.openvino_vision_server", description=__doc__)
    parser.add_argument("folder", help="from `optimum-cli export openvino`")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument(
        "--properties", type=json.loads, default={}, metavar="JSON", help="for the CPU plugin"
    )
    options = parser.parse_args()
    processor = AutoProcessor.from_pretrained(options.folder)  # type: ignore[no-untyped-call]
    model = OVModelForVisualCausalLM.from_pretrained(options.folder, ov_config=options.properties)

    async def list_models(_: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": options.folder}]})

    async def chat(request: web.Request) -> web.Response:
        messages = (await request.json())["messages"]
        for part in (part for message in messages for part in message["content"]):
            if part["type"] == "image_url":  # which transformers 4 would silently leave out
                part.update(type="image", url=part.pop("image_url")["url"])
        inputs: Any = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        token = model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1].item()
        usage = {"prompt_tokens": inputs["input_ids"].shape[1], "completion_tokens": 1}
        event = json.dumps({"choices": [{"token_ids": [token]}], "usage": usage})
        return web.Response(text=f"data: {event}\n\n", content_type="text/event-stream")

    app = web.Application()
    app.add_routes([web.get("/v1/models", list_models), web.post("/v1/chat/completions", chat)])
    web.run_app(app, host="127.0.0.1", port=options.port, access_log=None)


if __name__ == "__main__":
    main()
