"""transformers' `generate` in bfloat16 behind the completions route, so that one client times everything.

Greedy, one request at a time. Usage: python -m benchmarks.generate_server FOLDER PORT
"""

import json
import sys
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
from transformers import AutoModelForCausalLM


class _Streamer:
    def __init__(self, send: Callable[[dict[str, Any]], None]) -> None:
        self._send = send
        self._has_seen_prompt = False  # `generate` hands over the prompt first

    def put(self, tokens: torch.Tensor) -> None:
        if self._has_seen_prompt:
            self._send({"choices": [{"token_ids": tokens.tolist()}]})
        self._has_seen_prompt = True

    def end(self) -> None:
        pass


def main() -> None:
    folder, port = sys.argv[1:]
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": [{"id": folder}]}).encode())

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            prompt = torch.tensor([body["prompt"]])
            with torch.inference_mode():
                tokens = model.generate(
                    prompt,
                    max_new_tokens=body["max_tokens"],
                    do_sample=False,
                    streamer=_Streamer(self._event),
                )
            given = prompt.shape[1]
            self._event({"usage": {"prompt_tokens": given, "completion_tokens": tokens.shape[1] - given}})

        def _event(self, event: dict[str, Any]) -> None:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
