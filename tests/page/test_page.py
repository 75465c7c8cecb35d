"""The page in headless Chromium, on a real gateway with scripted workers."""

from pathlib import Path

import httpx
import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Cancel, Failed, Generate, Tokens
from tests.gateway.scripted import ScriptedWorker, gateway_for, tokens_for, wait_until

MARKUP = '<img src="/x" onerror="document.title=1"><b>é😀</b>'


@pytest.fixture(scope="module")
def model(smollm):
    return load_model(Path(smollm), "<i>a model</i>", GatewaySettings())


@pytest.fixture(autouse=True)
def blank_afterwards(browser):
    yield
    browser.get("about:blank")
    browser.get_log("browser")


def texts(browser, selector):
    """Of what is visible, read in one go, as the page replaces nodes while it refreshes."""
    script = (
        "return [...document.querySelectorAll(arguments[0])]"
        ".filter(node => node.checkVisibility()).map(node => node.textContent)"
    )
    return browser.execute_script(script, selector)


def visit(browser, gateway):
    browser.get(gateway.url)
    wait_until(lambda: texts(browser, "#workers tr"))


def say(browser, text):
    box = browser.find_element(By.ID, "message")
    browser.execute_script("arguments[0].value = arguments[1]", box, text)  # the driver types no emoji
    box.send_keys(Keys.ENTER)


def test_the_fleet_is_live_and_differing_fields_are_named(browser, model):
    decode, prefill = ScriptedWorker(), ScriptedWorker("prefill", model="b", context_limit=100)
    with gateway_for(model, [decode, prefill]) as gateway:
        visit(browser, gateway)
        assert texts(browser, "#model") == ["<i>a model</i> · 8,192 tokens of context"]
        assert texts(browser, "#workers .badge") == ["ready", "ready"]
        assert texts(browser, "#differences strong") == [
            "Workers differ in model",
            "Workers differ in context_limit",
        ]
        assert f"b on prefill {prefill.address}" in texts(browser, "#differences div div")
        prefill.die()
        wait_until(lambda: texts(browser, "#workers .badge") == ["lost", "ready"])
        assert texts(browser, "#health") == ["serving with 1 of 2 workers"]
        assert texts(browser, "#differences strong") == []
        # The policy that the page is served with turns any load from elsewhere into an error here.
        assert browser.get_log("browser") == []
        assert "default-src 'none'" in gateway.http.get("/").headers["Content-Security-Policy"]
    wait_until(lambda: texts(browser, "#health") == ["the gateway does not answer"])


def test_a_chat_keeps_text_as_text_and_shows_in_the_plots(browser, model):
    decode = ScriptedWorker()
    decode.says = model.tokenizer.encode(f"{MARKUP}!<|im_end|>", add_special_tokens=False)
    with gateway_for(model, [decode]) as gateway:
        visit(browser, gateway)
        say(browser, MARKUP)
        wait_until(lambda: texts(browser, ".note")[0].startswith(f"{len(decode.says)} tokens"))
        assert (texts(browser, ".user"), texts(browser, ".answer")) == ([MARKUP], [f"{MARKUP}!"])
        assert browser.find_elements(By.CSS_SELECTOR, "img, b, i") == []

        first = decode.expect(Generate)
        say(browser, "Again")
        history = first.tokens + decode.says
        assert decode.expect(Generate).tokens[: len(history)] == history

        wait_until(lambda: not any("–" in caption for caption in texts(browser, "figcaption")))  # noqa: RUF001
        lines = (
            "return [...document.querySelectorAll('figure path:not(.dots)')].map(p => p.getAttribute('d'))"
        )
        assert [line[:1] for line in browser.execute_script(lines)] == ["M"] * 6
        assert browser.get_log("browser") == []


def test_a_reply_can_be_stopped_and_an_error_is_shown(browser, model):
    decode = ScriptedWorker()
    with gateway_for(model, [decode]) as gateway:
        visit(browser, gateway)
        say(browser, "Hi")
        decode.send(
            Tokens(
                tokens_for(decode.expect(Generate), model.tokenizer.encode("So", add_special_tokens=False))
            )
        )
        wait_until(lambda: texts(browser, ".answer") == ["So"])
        browser.find_element(By.ID, "send").click()
        decode.expect(Cancel)
        wait_until(lambda: texts(browser, ".note") == ["Stopped."])
        say(browser, "Hi")
        decode.send(Failed(decode.expect(Generate).attempt, "kv_mismatch", MARKUP))
        wait_until(lambda: texts(browser, ".note.bad") == [MARKUP])


def test_with_a_key_the_page_asks_for_it_and_shows_nothing_before(browser, model):
    with gateway_for(model, [ScriptedWorker()], api_key="sesame") as gateway:
        with httpx.Client(base_url=gateway.url, trust_env=False, headers={"Accept": "text/html"}) as stranger:
            assert [stranger.get(path).status_code for path in ("/", "/metrics", "/status")] == [401] * 3
            assert model.name not in stranger.get("/").text
        browser.get(gateway.url)
        wait_until(lambda: texts(browser, "#login"))
        browser.find_element(By.ID, "key").send_keys("wrong", Keys.ENTER)
        wait_until(lambda: texts(browser, "#login-note") == ["That key is wrong."])
        assert texts(browser, "main") == []
        browser.find_element(By.ID, "key").send_keys("sesame", Keys.ENTER)
        wait_until(lambda: texts(browser, "#workers .badge") == ["ready"])
        visit(browser, gateway)  # a reload does not ask again
        assert texts(browser, "#login") == []
