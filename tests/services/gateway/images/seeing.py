"""The files by which a gateway knows a model that sees images, and images to send to it."""

import base64
import io
import json

import numpy as np
import tokenizers
from PIL import Image

END = "<|im_end|>"
PLACEHOLDER = 9
# Each family's image token, and then the tokens that frame it.
TOKENS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "gemma4": ["<|image|>", "<|image>", "<image|>"],
    "mistral3": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    "qwen3_5": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
}
PRINTED = {family: tokens[0] for family, tokens in TOKENS.items()} | {
    "gemma3": "<start_of_image>",
    "qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>",
}


def template(printed, takes_parts="true"):
    """Where `takes_parts` is false, it prints a list as Python would, like Mistral's for a tool's result."""
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}:"
        "{% if m.content is string or not (" + takes_parts + ") %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ '" + printed + "' if part.type == 'image' else part.text | trim }}"
        "{% endfor %}{% endif %}"
        "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        + END + "{% endfor %}<|im_start|>assistant:"
    )  # fmt: skip


def write_tokenizer(folder, family):
    image, *frames = TOKENS[family]
    markers = ["<|endoftext|>", "<|im_start|>", END, *frames]
    markers += [*(f"<unused{number}>" for number in range(len(markers), PLACEHOLDER)), image]
    tokens = [*markers, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(markers)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": END, "chat_template": template(PRINTED[family])}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write(folder, family, processor, vision=(), **config):
    """Write a model without weights."""
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": family, "vision_config": dict(vision)})
    )
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return write_tokenizer(folder, family)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def part(given):
    """A part of a chat message, from a text or an image."""
    if isinstance(given, str | dict):
        return {"type": "text", "text": given} if isinstance(given, str) else given
    return linked(data_url(given))


def linked(url):
    return {"type": "image_url", "image_url": {"url": url}}


def said(*parts, role="user", **fields):
    return {"role": role, "content": list(map(part, parts))} | fields
