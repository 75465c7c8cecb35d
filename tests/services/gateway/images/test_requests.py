"""Images in every API, through a real gateway, as far as a scripted worker."""

import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from PIL import Image

from baton.flags import read
from baton.llm.engine_args import parse_keywords
from baton.llm.images import CallImages
from baton_gateway.api import admission
from baton_gateway.api.admission import AdmissionControl
from baton_gateway.errors import ApiError
from baton_gateway.fleet.routing import prefix_keys
from baton_gateway.images import decoding, sources
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire import images as wire_images
from baton_wire.cache_key import CacheKey
from baton_wire.images import ImageError, PromptImage
from baton_wire.messages import Generate
from tests.services.gateway import scripted
from tests.services.gateway.images import seeing
from tests.services.gateway.images.seeing import END, data_url, encoded, linked, noise, said, saved
from tests.services.gateway.scripted import ScriptedWorker, events_of, gateway_for

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
WIDE, SMALL = noise(16, 8), noise(8, 8)
ONE, TWO = (f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (1, 2))
CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
CALLED = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]}


class Worker(ScriptedWorker):
    """Gives every request one answer, and keeps the latest prompt."""

    answer = (2,)  # the end of a turn

    def _take(self, message):
        if isinstance(message, Generate):
            self.says, (self.prompt,) = list(self.answer), message.prompts
        super()._take(message)


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    processor = {"patch_size": 4, "min_pixels": 64, "max_pixels": 2**18}
    folder = seeing.write(tmp_path_factory.mktemp("seeing"), "qwen3_5", processor)
    return cache(lambda **flags: load_model(folder, "m", GatewaySettings(**flags)))


@pytest.fixture(scope="module")
def gateway(model_with):
    model, worker = model_with(allowed_media_domains=("127.0.0.1",), limit_mm_per_prompt=4), Worker()
    with gateway_for(model, [worker]) as gateway:
        gateway.worker, gateway.model = worker, model
        yield gateway


def sent(gateway, path, **body):
    """Return the prompt that the worker got, and the pixels of its images."""
    response = gateway.http.post(path, json={"max_tokens": 1} | body)
    assert response.status_code == 200, response.text
    asked = gateway.worker.prompt
    wire_images.ImageFormat(seeing.PLACEHOLDER, 8, 4096).check(asked.tokens, asked.images)
    return gateway.model.tokenizer.decode(asked.tokens), [placed.image.pixels for placed in asked.images]


def refusal(gateway, *parts, **fields):
    response = gateway.chat(messages=[said(*parts)], **fields)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def turns(*texts):
    return "".join(f"<|im_start|>{text}{END}" for text in texts) + "<|im_start|>assistant:"


def block(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(image)}}


def test_every_api_gives_the_same_prompt_for_images_in_a_question_and_in_a_tools_result(gateway):
    chat = [said("A", WIDE, "B"), CALLED, said(SMALL, role="tool", tool_call_id="c")]
    wide, small = ({"type": "input_image", "image_url": data_url(each)} for each in (WIDE, SMALL))
    items = [
        said({"type": "input_text", "text": "A"}, wide, "B"),
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [small]},
    ]
    blocks = [
        said("A", block(WIDE), "B"),
        said({"type": "tool_use", "id": "c", "name": "look", "input": {}}, role="assistant"),
        said({"type": "tool_result", "tool_use_id": "c", "content": [block(SMALL)]}),
    ]
    expected = turns(f"user:A{TWO}B", f"assistant:{CALL}", f"tool:{ONE}"), [WIDE.tobytes(), SMALL.tobytes()]
    assert sent(gateway, CHAT, messages=chat) == expected
    assert sent(gateway, RESPONSES, input=items) == expected
    assert sent(gateway, MESSAGES, messages=blocks) == expected

    tokens = gateway.http.post("/tokenize", json={"messages": chat}).json()["tokens"]
    assert gateway.model.tokenizer.decode(tokens) == expected[0]
    counted = gateway.http.post(f"{MESSAGES}/count_tokens", json={"messages": blocks}).json()
    assert counted == {"input_tokens": len(tokens)}


def test_other_spellings_of_an_image_are_read(gateway):
    expected = turns(f"user:{ONE}Hi"), [SMALL.tobytes()]
    for message in (
        said({"type": "image_url", "image_url": data_url(SMALL)}, "Hi"),
        said({"type": "image", "url": data_url(SMALL)}, "Hi"),
        {"role": "user", "content": "Hi", "images": [encoded(SMALL)]},
    ):
        assert sent(gateway, CHAT, messages=[message]) == expected
    shot = {"type": "computer_screenshot", "image_url": data_url(SMALL)}
    items = [said("Go"), {"type": "computer_call", "call_id": "c"}]
    prompt, pixels = sent(
        gateway, RESPONSES, input=[*items, {"type": "computer_call_output", "output": shot}]
    )
    assert (f"}}{ONE}{END}" in prompt, pixels) == (True, [SMALL.tobytes()])


@pytest.mark.parametrize(
    "template",
    [
        seeing.template(seeing.PRINTED["qwen3_5"], "m.role == 'user'"),
        seeing.template("", "false"),
        seeing.template(seeing.PRINTED["qwen3_5"], "m.role != 'system' or raise_exception('No images')"),
        seeing.template(seeing.PRINTED["qwen3_5"]).replace("{{ m.content }}", ""),
    ],
    ids=["parts only from the user", "no parts", "none in a system message", "only parts"],
)
def test_a_template_loses_no_image(model_with, template):
    model, worker = model_with(chat_template=template), Worker()
    messages = [said(SMALL, role="system"), said("A", WIDE), CALLED, said(SMALL, "B", role="tool")]
    with gateway_for(model, [worker]) as gateway:
        gateway.worker, gateway.model = worker, model
        prompt, pixels = sent(gateway, CHAT, messages=messages)
    assert prompt == turns(f"system:{ONE}", f"user:A{TWO}", f"assistant:{CALL}", f"tool:{ONE}B")
    assert pixels == [each.tobytes() for each in (SMALL, WIDE, SMALL)]


def test_text_that_spells_an_image_token_stays_text(gateway, model_with):
    messages = [
        said("<|image_pad|> <|image_", SMALL, "pad|>"),
        said("<|image_pad|>", role="assistant"),
        said("?"),
    ]
    tokens = gateway.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert (tokens.count(seeing.PLACEHOLDER), gateway.model.tokenizer.decode(tokens).count("pad|>")) == (1, 4)
    assert model_with(split_special_tokens=False).escaper.escape("<|image_pad|>") != "<|image_pad|>"
    forged = b'{"messages": [{"role": "user", "content": "\\ud800 is the mark of an image"}]}'
    assert gateway.http.post(CHAT, content=forged).status_code == 400


def test_what_cannot_be_used_is_refused_by_name_and_nothing_is_decoded(gateway, monkeypatch):
    monkeypatch.setattr(decoding.ImageFile, "decode", lambda _: pytest.fail("It was decoded."))
    fresh, large = noise(8, 8, seed=1), Image.new("RGB", (512, 512))
    assert "messages[0].content[1]. The file is damaged" in refusal(gateway, fresh, saved(fresh)[:-20])
    assert "content[4] is image 5 of the request, but --limit-mm-per-prompt" in refusal(gateway, *[fresh] * 5)
    assert "too long: at least 8192 tokens" in refusal(gateway, large, large)
    assert "stores no files" in refusal(gateway, {"type": "input_image", "file_id": "file-1"})
    assert "takes text and images only" in refusal(gateway, {"type": "input_audio"})
    assert "scheme 'file'" in refusal(gateway, linked("file:///no/such/photo.png"))
    assert "more than 16,384 characters" in refusal(gateway, linked("file:///" + "a" * 20_000))


def test_a_streamed_response_fails_as_an_overflow_when_its_images_alone_are_too_long(gateway):
    large = {"type": "input_image", "image_url": data_url(Image.new("RGB", (512, 512)))}
    body = {"input": [{"role": "user", "content": [large, large]}]}
    _, failed = events_of(gateway.http.post(RESPONSES, json=body | {"stream": True}).raise_for_status())
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    assert gateway.http.post(RESPONSES, json=body).status_code == 400


def test_a_prompt_with_images_is_never_truncated(gateway):
    assert "cannot be truncated" in refusal(gateway, SMALL, "Hi", truncate_prompt_tokens=5)


def test_the_gateway_serves_while_an_image_is_decoded_and_decodes_it_once_for_each_owner(
    gateway, monkeypatch
):
    entered, release, decode, calls = threading.Event(), threading.Event(), decoding.ImageFile.decode, []

    def held(file):
        calls.append(entered.set())
        assert release.wait(scripted.PATIENCE)
        return decode(file)

    monkeypatch.setattr(decoding.ImageFile, "decode", held)
    messages = [said(noise(8, 8, seed=2), "Hi")]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(gateway.chat, messages=messages)
        assert entered.wait(scripted.PATIENCE)
        assert gateway.chat().status_code == 200
        assert "damaged" in refusal(gateway, saved(SMALL)[:-20])
        release.set()
        assert first.result().status_code == 200
    assert (gateway.chat(messages=messages).status_code, len(calls)) == (200, 1)
    assert (gateway.chat(messages=messages, cache_salt="other").status_code, len(calls)) == (200, 2)
    as_another_tenant = gateway.http.post(CHAT, json={"messages": messages}, headers={"X-Tenant-Id": "ann"})
    assert (as_another_tenant.status_code, len(calls)) == (200, 3)


def test_an_image_stays_counted_until_it_is_decoded_even_if_its_client_hangs_up(gateway, monkeypatch):
    entered, release, decode = threading.Event(), threading.Event(), decoding.ImageFile.decode
    monkeypatch.setattr(
        decoding.ImageFile, "decode", lambda file: (entered.set(), release.wait(), decode(file))[-1]
    )
    try:
        with pytest.raises(httpx.ReadTimeout):
            gateway.http.post(CHAT, json={"messages": [said(noise(64, 64, seed=3))]}, timeout=0.3)
        assert entered.wait(scripted.PATIENCE)
        assert gateway.chat().status_code == 200  # by now the gateway has seen the hang-up
        assert gateway.admission._memory > 12 * 64**2
    finally:
        release.set()
    scripted.wait_until(lambda: gateway.admission._memory == 0)


def test_cached_images_give_way_to_requests_that_need_their_memory(model_with, monkeypatch):
    calls, decode = [], decoding.ImageFile.decode
    monkeypatch.setattr(decoding.ImageFile, "decode", lambda file: calls.append(file) or decode(file))
    monkeypatch.setattr(admission, "MIN_REQUEST_MEMORY", 2**20)
    chats = [[said(Image.new("RGB", (128, 128), (shade, 0, 0)))] for shade in range(10)]  # 52 KiB each
    with gateway_for(model_with(), [Worker()], max_body_size=2**14) as gateway:
        for messages in [*chats, chats[0]]:
            assert gateway.chat(messages=messages).status_code == 200
        assert len(calls) == 10
        assert gateway.complete(n=64, max_tokens=1).status_code == 200  # 530 KiB
        assert (gateway.chat(messages=chats[1]).status_code, len(calls)) == (200, 11)


def test_a_finished_request_frees_its_pixels_without_the_garbage_collector(gateway):
    def num_placed():
        return sum(isinstance(each, PromptImage) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        assert gateway.chat(messages=[said(SMALL)]).status_code == 200
        before = num_placed()  # the scripted worker keeps its latest prompt
        for _ in range(3):
            assert gateway.chat(messages=[said(SMALL)]).status_code == 200
        assert num_placed() <= before
    finally:
        gc.enable()


def test_pixels_are_counted_before_they_exist_and_for_as_long_as_the_request_runs(gateway, monkeypatch):
    counts, hold = [], AdmissionControl.hold_memory
    monkeypatch.setattr(
        AdmissionControl, "hold_memory", lambda *given: (counts.append(given[2]), hold(*given))
    )
    messages = [said(Image.new("RGBA", (1500, 1500), "red"))]
    tracemalloc.start()
    try:
        assert gateway.chat(messages=messages).status_code == 200
        _, traced = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    in_pillow = 2 * 4 * 1500**2  # the decoded image, and the white page under it
    assert max(counts) > traced + in_pillow > counts[-1] > 3 * 512**2


def test_prompts_are_routed_apart_from_their_first_different_image_on():
    def keys(pixel):
        image = PromptImage(wire_images.Image.of(1, 1, pixel), ((70, 80),))
        return prefix_keys([9] * 128, CacheKey(), [image])

    assert [ours == theirs for ours, theirs in zip(keys(b"abc"), keys(b"abd"), strict=True)] == [1, 1, 0, 0]


@pytest.fixture(scope="module")
def site():
    """A server on loopback. It is allowed as 127.0.0.1, and not as localhost."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            elsewhere = f"http://localhost:{server.server_port}/secret"
            target = {"/moved": "/photo", "/loop": "/loop", "/away": elsewhere, "/file": "file:///no/such"}
            self.send_response(302 if self.path in target else 404 if self.path == "/gone" else 200)
            if self.path in target:
                self.send_header("Location", target[self.path])
            if self.path == "/huge":
                self.send_header("Content-Length", str(2**30))
            self.end_headers()
            if self.path == "/slow":
                is_over.wait()
            else:
                self.wfile.write({"/photo": saved(SMALL), "/long": bytes(4096)}.get(self.path, b"<html>"))

        def log_message(self, *_):
            pass

    server, is_over = ThreadingHTTPServer(("127.0.0.1", 0), Handler), threading.Event()
    server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    is_over.set()
    server.shutdown()
    server.server_close()


def test_a_url_on_an_allowed_host_is_fetched(gateway, site):
    inline = sent(gateway, CHAT, messages=[said(SMALL)])
    assert sent(gateway, CHAT, messages=[said(linked(f"{site.url}/moved"))]) == inline
    by_url = {"type": "image", "source": {"type": "url", "url": f"{site.url}/photo"}}
    assert sent(gateway, MESSAGES, messages=[said(by_url)]) == inline


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/away", "redirects to the host 'localhost', which is not in --allowed-media-domains"),
        ("/file", "redirects to the scheme 'file'"),
        ("/loop", "redirects more than 5 times"),
        ("/gone", "answered 404"),
        ("/page", "is a web page"),
        ("/huge", "larger than"),
        ("/long", "larger than"),
        ("/slow", "took more than 0.2 s"),
    ],
)
def test_a_fetch_has_limits(gateway, site, monkeypatch, path, message):
    monkeypatch.setattr(decoding, "MAX_IMAGE_BYTES", 4000)
    if path == "/slow":
        monkeypatch.setattr(sources, "IMAGE_FETCH_SECONDS", 0.2)
    assert message in refusal(gateway, linked(site.url + path))
    assert "/secret" not in site.paths


def test_llm_fetches_by_the_same_rules(gateway, site):
    images = CallImages(gateway.model)
    assert images.of_prompt({"image": f"{site.url}/moved"})[0].tiles[0].pixels == SMALL.tobytes()
    with pytest.raises(ApiError, match="not in --allowed-media-domains"):
        images.of_prompt({"image": f"{site.url}/away"})


def test_the_flags_are_read_as_vllm_spells_them():
    keywords = {
        "allowed_media_domains": ["A.test", "*.b.test:8080"],
        "limit_mm_per_prompt": {"image": {"count": 2, "width": 512}, "video": 0},
    }
    settings = read(GatewaySettings, parse_keywords("m", keywords))
    assert (settings.allowed_media_domains, settings.limit_mm_per_prompt) == (("a.test", "*.b.test:8080"), 2)


def test_without_the_flag_nothing_is_fetched(model_with, site):
    with gateway_for(model_with(), [ScriptedWorker()]) as gateway:
        assert "not in --allowed-media-domains" in refusal(gateway, linked(f"{site.url}/secret"))
    assert "/secret" not in site.paths


def test_a_host_is_matched_whole():
    """`check_url` only reads the URL."""
    domains = ("img.test", "*.cdn.test", "one.test:8080")
    for url in ("https://IMG.test./a", "http://img.test:81", "http://a.b.cdn.test", "http://one.test:8080"):
        assert sources.check_url(url, domains).host
    for host in (
        "img.test.b.test",
        "aimg.test",
        "img.test@b.test",
        "b.test#@img.test",
        "acdn.test",
        "one.test",
    ):
        with pytest.raises(ImageError, match="not in --allowed-media-domains"):
            sources.check_url(f"http://{host}/img.test", domains)
