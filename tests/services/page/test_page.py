"""The page in headless Chromium, on a real gateway with scripted workers."""

import httpx
import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Cancel, Failed, Generate
from baton_wire.tokens import Tokens
from tests.services.gateway import thinking
from tests.services.gateway.scripted import ScriptedWorker, gateway_for, tokens_for, wait_until

pytestmark = pytest.mark.usefixtures("blank_afterwards")

MARKUP = '<img src="/x" onerror="document.title=1"><b>é😀</b>'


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
        assert "Check --max-model-len or --kv-cache-memory." in texts(browser, "#differences div div")
        prefill.unreachable = (str(decode.address),)
        wait_until(lambda: texts(browser, "#health") == ["serving with a dead link"])
        assert str(decode.address) in texts(browser, "#problems strong")[0]
        prefill.die()
        wait_until(lambda: texts(browser, "#workers .badge") == ["lost", "ready"])
        assert texts(browser, "#health") == ["serving with 1 of 2 workers"]
        assert texts(browser, "#differences strong") == []
        assert "Workers lost1 (prefill 1)" in texts(browser, "#totals div")
        gateway.admission.draining = True
        wait_until(lambda: texts(browser, "#health.warn") == ["draining"])
        # The policy that the page is served with turns any load from elsewhere into an error here.
        assert browser.get_log("browser") == []
        assert "default-src 'none'" in gateway.http.get("/").headers["Content-Security-Policy"]
    wait_until(lambda: texts(browser, "#health") == ["the gateway does not answer"])
    say(browser, "Hi")
    wait_until(
        lambda: texts(browser, ".note.bad") == ["The gateway does not answer. Check that it is running."]
    )


def test_an_unused_worker_has_its_reason_and_a_second_fingerprint_stands_by(browser, model):
    workers = [ScriptedWorker(model="a"), ScriptedWorker(model="b"), ScriptedWorker("prefill")]
    with gateway_for(model, [], names=[worker.address for worker in workers], ready=False) as gateway:
        wait_until(lambda: gateway.states() == ["ready", "ready", "incompatible"])
        wait_until(lambda: gateway.status()["served_fingerprint"])
        visit(browser, gateway)
        assert texts(browser, "#health.warn") == ["serving with 1 of 3 workers"]
        assert sorted(texts(browser, "#workers .badge")) == ["incompatible", "ready", "standby"]
        assert gateway.status()["served_fingerprint"][:12] in texts(browser, "#problems strong")[0]
        assert "was given as --decode" in texts(browser, "#problems div div")[1]
    for worker in workers:
        worker.die()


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
            "return [...document.querySelectorAll('figure:not([hidden]) path:not(.dots)')]"
            ".map(p => p.getAttribute('d'))"
        )
        assert [line[:1] for line in browser.execute_script(lines)] == ["M"] * 7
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
        # What is on the screen is the history, and the question that failed is ready to be sent again.
        assert texts(browser, ".user") == ["Hi"]
        assert browser.find_element(By.ID, "message").get_attribute("value") == "Hi"
        wait_until(lambda: "Failed1" in texts(browser, "#totals div"))


def test_reasoning_shows_apart_from_the_answer_and_stays_out_of_the_history(browser, smollm, tmp_path):
    thinker, decode = load_model(thinking.write(tmp_path, smollm), "m", GatewaySettings()), ScriptedWorker()
    decode.says = thinker.tokenizer.encode("<think>Zebras.</think>Yes.<|im_end|>", add_special_tokens=False)
    with gateway_for(thinker, [decode]) as gateway:
        visit(browser, gateway)
        say(browser, "Well?")
        wait_until(lambda: "tokens" in texts(browser, ".note")[0])
        assert [texts(browser, each) for each in ("summary", "details .reasoning", ".answer")] == [
            ["Reasoning"],
            ["Zebras."],
            ["Yes."],
        ]
        browser.find_element(By.TAG_NAME, "summary").click()
        assert texts(browser, ".reasoning") == []
        decode.forget()
        say(browser, "Sure?")
        assert "Zebras" not in thinker.tokenizer.decode(decode.expect(Generate).tokens)


def is_in_view(browser, selector):
    script = (
        "const box = document.querySelector(arguments[0]).getBoundingClientRect();"
        "return box.left >= 0 && box.right <= innerWidth && box.bottom > 0 && box.bottom <= innerHeight"
    )
    return browser.execute_script(script, selector)


@pytest.mark.parametrize(("width", "height"), [(1366, 650), (900, 600), (360, 640)])
def test_the_answer_and_stop_stay_in_view_and_the_box_grows(browser, model, width, height):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 400}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    decode = ScriptedWorker()
    with gateway_for(model, [decode, ScriptedWorker("prefill", model="b")]) as gateway:
        visit(browser, gateway)
        box = browser.find_element(By.ID, "message")
        one_line = box.size["height"]
        box.send_keys("Tell me more. " * 9)
        assert box.size["height"] > one_line
        assert browser.execute_script("return arguments[0].scrollHeight <= arguments[0].clientHeight", box)
        box.send_keys(Keys.ENTER)
        story = model.tokenizer.encode("And so on.\n" * 60 + "End", add_special_tokens=False)
        decode.send(Tokens(tokens_for(decode.expect(Generate), story)))
        wait_until(lambda: texts(browser, ".answer")[0].endswith("End"))
        assert (texts(browser, "#send"), texts(browser, "summary"), box.size["height"]) == (
            ["Stop"],
            [],
            one_line,
        )
        assert all(is_in_view(browser, each) for each in (".answer", "#send", "#new-chat", "#message"))
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_caption_covers_the_plot_and_neither_a_late_reply_nor_an_outage_is_drawn(browser, model):
    script = """
        const figure = html("figure", {}, html("h2", {}, "test"));
        const plot = new Plot(figure, formatRounded, 1, {
          rate: (interval) => interval.rate("baton_tokens_total"),
          most: (interval) => interval.quantile("baton_gap", 0.99),
        });
        const readings = arguments[0].map((text) => text && new Scrape(text));
        readings.slice(1).forEach((after, at) => plot.add(after && readings[at] && [readings[at], after]));
        const strokes = figure.querySelector("path").getAttribute("d").replace(/[^ML]/g, "");
        return [plot.points.map((point) => point.values[0]), strokes, figure.lastChild.textContent];
    """

    def reading(seconds, slow):
        buckets = {"1.0": 10 * seconds - slow, "9.0": 10 * seconds, "+Inf": 10 * seconds}
        series = {"uptime_seconds": seconds, "tokens_total": 10 * seconds, "gap_count": 10 * seconds}
        series |= {f'gap_bucket{{le="{bound}"}}': value for bound, value in buckets.items()}
        return "".join(f"baton_{name} {value}\n" for name, value in series.items())

    readings = [
        reading(0, 0),
        reading(1, 5),
        reading(3, 5),
        None,
        reading(20, 5),
        reading(21, 5),
        reading(22, 5),
    ]
    with gateway_for(model, [ScriptedWorker()]) as gateway:
        visit(browser, gateway)
        rates, strokes, caption = browser.execute_script(script, readings)
    assert (rates, strokes) == ([10, 10, None, None, 10, 10], "MLML")
    assert caption.startswith("rate 10most 8.2")


def test_with_a_key_the_page_asks_for_it_and_shows_nothing_before(browser, model):
    with gateway_for(model, [ScriptedWorker()], api_key="sesame") as gateway:
        with httpx.Client(base_url=gateway.url, trust_env=False, headers={"Accept": "text/html"}) as stranger:
            assert [stranger.get(path).status_code for path in ("/", "/metrics", "/status")] == [401] * 3
            assert model.name not in stranger.get("/").text
        browser.get(gateway.url)
        wait_until(lambda: texts(browser, "#login"))
        browser.find_element(By.ID, "key").send_keys("wrong", Keys.ENTER)
        wait_until(lambda: texts(browser, "#login-note.bad") == ["That key is wrong."])
        assert texts(browser, "main") == []
        browser.find_element(By.ID, "key").send_keys("sesame", Keys.ENTER)
        wait_until(lambda: texts(browser, "#workers .badge") == ["ready"])
        visit(browser, gateway)  # a reload does not ask again
        assert texts(browser, "#login") == []
