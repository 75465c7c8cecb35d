"""The page's chat in headless Chromium, at the sizes of a laptop and a phone."""

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Cancel, Generate
from baton_wire.tokens import Token, Tokens
from tests.services.gateway import thinking
from tests.services.gateway.scripted import ScriptedWorker, gateway_for, wait_until
from tests.services.page.test_page import say, texts, visit

pytestmark = pytest.mark.usefixtures("blank_afterwards")

CODE = "def f(x):\n    return " + " + ".join(["x"] * 60)
STORY = "And so on.\n\n" * 40 + "End"


def encode(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


class Reply:
    """The answer to the worker's next request, sent piece by piece."""

    def __init__(self, model, decode):
        self._model, self._decode = model, decode
        self.asked = decode.expect(Generate)
        self._length = len(self.asked.tokens)

    def write(self, text):
        ids = encode(self._model, text)
        self._decode.send(Tokens([Token(self.asked.attempt, *pair) for pair in enumerate(ids, self._length)]))
        self._length += len(ids)


def measure(browser, selector, expression):
    script = f"const node = [...document.querySelectorAll(arguments[0])].at(-1); return {expression}"
    return browser.execute_script(script, selector)


def is_end_visible(browser, selector):
    """Whether the last line of the last match is on the screen, and neither covered nor scrolled away."""
    corner = "node.getBoundingClientRect().left + 9, node.getBoundingClientRect().bottom - 5"
    return measure(browser, selector, f"node?.contains(document.elementFromPoint({corner}))")


def draft(browser):
    return browser.find_element(By.ID, "message").get_attribute("value")


def wait_for_notes(browser, count):
    return wait_until(lambda: len(notes := list(filter(None, texts(browser, ".note")))) == count and notes)


@pytest.mark.parametrize("host", ["127.0.0.1", "baton.test"], ids=["secure context", "plain http"])
def test_streaming_code_scrolls_sideways_and_is_copied(browser, model, screen_width, host):
    decode = ScriptedWorker()
    with gateway_for(model, [decode], allowed_hosts=("baton.test",)) as gateway:
        browser.get(f"http://{host}:{gateway.port}")
        wait_until(lambda: texts(browser, "#workers tr"))
        assert browser.execute_script("return isSecureContext") == (host == "127.0.0.1")
        say(browser, "Hi")
        reply = Reply(model, decode)
        reply.write(f"```python\n{CODE}")
        wait_until(lambda: texts(browser, "pre") == [CODE])
        measure(browser, "pre", "node.scrollLeft = 50")
        ending = f"\n# {host} at {screen_width}"  # differs from what an earlier test left in the clipboard
        reply.write(f"{ending}\n```\nDone")
        wait_until(lambda: texts(browser, ".answer p") == ["Done"])
        assert measure(browser, "pre", "node.scrollLeft") == 50
        assert browser.execute_script("return document.documentElement.scrollWidth") <= screen_width
        browser.find_element(By.CLASS_NAME, "copy").click()
        wait_until(lambda: texts(browser, ".copy") == ["Copied"])
        browser.find_element(By.ID, "message").send_keys(Keys.CONTROL, "v")
        wait_until(lambda: draft(browser) == CODE + ending)


def test_a_double_click_sends_and_stop_stays_where_it_is(browser, model, screen_width):
    decode = ScriptedWorker()
    with gateway_for(model, [decode]) as gateway:
        visit(browser, gateway)
        button = browser.find_element(By.ID, "send")
        browser.find_element(By.ID, "message").send_keys("Hi")
        ActionChains(browser).double_click(button).perform()
        reply, place = Reply(model, decode), button.rect
        reply.write(STORY)
        wait_until(lambda: texts(browser, ".answer")[0].endswith("End"))
        assert (button.text, button.rect) == ("Stop", place)
        assert is_end_visible(browser, "#send")
        button.click()
        decode.expect(Cancel)


def test_a_new_message_its_answer_and_an_error_come_into_view(browser, model, screen_width):
    decode = ScriptedWorker(context_limit=1000)
    decode.says = encode(model, f"{STORY}<|im_end|>")
    with gateway_for(model, [decode]) as gateway:
        visit(browser, gateway)
        say(browser, "Far too long.\n" * 400)
        assert "Shorten it" in wait_for_notes(browser, 1)[-1]
        wait_until(lambda: is_end_visible(browser, ".note.bad"))
        say(browser, "Hi")
        wait_for_notes(browser, 2)
        measure(browser, "#turns", "node.scrollTop = 0")
        wait_until(lambda: not is_end_visible(browser, ".answer"))
        decode.says = None
        decode.forget()
        say(browser, "More")
        wait_until(lambda: is_end_visible(browser, ".user"))
        Reply(model, decode).write(STORY)
        wait_until(lambda: texts(browser, ".answer")[-1].endswith("End"))
        assert is_end_visible(browser, ".answer")


def test_a_full_context_advises_a_new_chat_which_then_takes_the_message(browser, model):
    decode = ScriptedWorker(context_limit=100)
    decode.says = encode(model, STORY)
    with gateway_for(model, [decode]) as gateway:
        visit(browser, gateway)
        say(browser, "Hi")
        wait_for_notes(browser, 1)
        say(browser, "More")
        for note in wait_for_notes(browser, 2):
            assert note.endswith("The context is full. Start a new chat to go on.")
        browser.find_element(By.ID, "new-chat").click()
        browser.find_element(By.ID, "send").click()
        assert "tokens" in wait_for_notes(browser, 1)[0]
        assert texts(browser, ".user") == ["More"]


def test_reasoning_without_an_answer_is_kept(browser, smollm, tmp_path):
    thinker, decode = load_model(thinking.write(tmp_path, smollm), "m", GatewaySettings()), ScriptedWorker()
    decode.says = encode(thinker, "<think>Zebras.")
    with gateway_for(thinker, [decode]) as gateway:
        visit(browser, gateway)
        say(browser, "Well?")
        assert "There was no answer" in wait_for_notes(browser, 1)[0]
        assert (texts(browser, ".user"), texts(browser, ".reasoning")) == (["Well?"], ["Zebras."])
        first = decode.expect(Generate)
        browser.find_element(By.ID, "send").click()
        assert decode.expect(Generate).tokens == first.tokens


def test_a_reload_keeps_the_chat_until_a_new_one_is_started(browser, model):
    decode = ScriptedWorker()
    with gateway_for(model, [decode]) as gateway:
        visit(browser, gateway)
        say(browser, "Hi")
        Reply(model, decode).write(STORY)
        wait_until(lambda: texts(browser, ".answer")[0].endswith("End"))
        browser.find_element(By.ID, "message").send_keys("More")
        browser.refresh()
        decode.expect(Cancel)
        wait_until(lambda: is_end_visible(browser, ".answer"))
        assert (texts(browser, ".user"), draft(browser)) == (["Hi"], "More")
        browser.find_element(By.ID, "send").click()
        assert STORY in model.tokenizer.decode(decode.expect(Generate).tokens)
        browser.find_element(By.ID, "new-chat").click()
        decode.expect(Cancel)
        assert texts(browser, ".turn") == []
        visit(browser, gateway)
        assert texts(browser, ".turn") == []
