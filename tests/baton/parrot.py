"""A mock server whose tokens are words, and whose model repeats what followed the last word before.

It has whichever faults and limits it is given by name.
"""

import base64
import io
import re
import threading

from PIL import Image

BOUNDARY = 200


class Parrot:
    def __init__(self, *traits, context=1000):
        self.traits = traits
        self.context = context
        self._seen = set()
        self._colours = {}  # its cache of images
        self._batch = threading.Barrier(5)
        self._has_batched = False

    def __call__(self, path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "parrot", "max_model_len": self.context}]}
        if path == "/tokenize" and "no tokenizer" not in self.traits:
            return 200, {"tokens": [1, 1, 5, 6] if "doubles BOS" in self.traits else [1, 5, 6]}
        if path == "/v1/chat/completions" and "chat only" not in self.traits:
            return 200, self._name_colour(body)
        if path != "/v1/completions" or "chat only" in self.traits:
            return 404, {"error": {"message": "no such route"}}
        if "crashes" in self.traits:
            return 500, {"error": {"message": "engine died"}}
        words = re.findall(r"\s*\S+", body["prompt"])
        if "truncates" in self.traits:
            words = words[-self.context + 1 :]
        is_unknown = "strict" in self.traits and {"cache_salt", "logprobs"} & body.keys()
        if is_unknown or len(words) > self.context or not (words or "answers nothing" in self.traits):
            return 400, {"error": {"message": "bad request"}}
        return 200, self._complete(words, body)

    def _name_colour(self, body):
        salt, image, *question = body["messages"][0]["content"]
        if not question:
            return {"choices": [{"message": {"content": "None"}}], "usage": {"prompt_tokens": 40}}
        image = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2])))
        key = salt["text"], (image if "forgets palettes" in self.traits else image.convert("RGB")).tobytes()
        is_warm = key in self._colours
        colour = self._colours.setdefault(key, "Red" if image.getpalette()[0] else "Blue")
        logprobs = {"content": [{"token": colour, "logprob": -0.1, "top_logprobs": []}]}
        choice = {"message": {"content": colour}, "logprobs": logprobs if "logprobs" in body else None}
        usage = {"prompt_tokens": 140, "prompt_tokens_details": {"cached_tokens": 128 * is_warm}}
        return {"choices": [choice], "usage": None if "no usage" in self.traits else usage}

    def _complete(self, words, body):
        given, key = len(words), (body["prompt"], body.get("cache_salt"))
        is_warm = key in self._seen and "no cache" not in self.traits
        self._seen.add(key)
        is_batched = "passphrase" in body["prompt"] and not self._has_batched
        if is_batched:
            self._batch.wait(60)  # breaks unless five requests really come at once
            self._has_batched = True

        logprobs = []
        for _ in range(body["max_tokens"]):
            is_long, has_crossed = len(words) > BOUNDARY, given <= BOUNDARY < len(words)
            is_broken = (
                ("stale rope" in self.traits and has_crossed)
                or ("bad when long" in self.traits and is_long and given > BOUNDARY + 20)
                or ("loops when warm" in self.traits and is_warm)
                or ("drifts in a batch" in self.traits and is_batched and len(words) >= given + 3)
                or "babbles" in self.traits
            )
            before = [at for at in range(len(words) - 1) if words[at] == words[-1] != " !"]
            following = words[before[-1] + 1] if before else " and"
            words.append(" !" if is_broken else following)
            logprobs.append(
                -0.1
                - 0.1 * ("rounds in decode" in self.traits and len(words) > given + 1)
                - 2.0 * ("unsure after crossing" in self.traits and has_crossed)
                - 1e-6 * ("rounds when warm" in self.traits and is_warm)
            )

        tokens, choice = words[given:], {"text": "".join(words[given:])}
        if "logprobs" in body and "logprobs as in chat" in self.traits:
            content = [
                {"token": t, "logprob": p, "top_logprobs": []} for t, p in zip(tokens, logprobs, strict=True)
            ]
            choice["logprobs"] = {"content": content}
        elif "logprobs" in body:
            choice["logprobs"] = {"tokens": tokens, "token_logprobs": logprobs}
        usage = {"prompt_tokens": given, "prompt_tokens_details": {"cached_tokens": given * is_warm}}
        return {"choices": [choice], "usage": None if "no usage" in self.traits else usage}
