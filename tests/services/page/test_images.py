"""Images in the page's chat, in headless Chromium."""

import pytest
from selenium.webdriver.common.by import By

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from tests.services.gateway.images import seeing
from tests.services.gateway.images.test_requests import Worker
from tests.services.gateway.scripted import gateway_for, wait_until
from tests.services.page.test_page import say, texts, visit

pytestmark = pytest.mark.usefixtures("blank_afterwards")

PHOTO, SCREEN = seeing.noise(16, 8), seeing.noise(8, 8)
PASTE = """
const clipboardData = new DataTransfer();
clipboardData.items.add(new File([Uint8Array.from(arguments[0])], "image.png", { type: "image/png" }));
byId("message").dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
"""


def test_picked_and_pasted_images_are_sent_kept_and_handed_back_when_refused(browser, tmp_path):
    def count(selector):
        return len(browser.find_elements(By.CSS_SELECTOR, selector))

    seeing.write(tmp_path, "qwen3_5", {"patch_size": 4, "min_pixels": 64})
    model, worker = load_model(tmp_path, "m", GatewaySettings()), Worker()
    worker.answer = model.tokenizer.encode(f"Seen{seeing.END}", add_special_tokens=False)
    PHOTO.save(tmp_path / "photo.png")
    with gateway_for(model, [worker]) as gateway:
        visit(browser, gateway)
        browser.find_element(By.ID, "image-picker").send_keys(str(tmp_path / "photo.png"))
        wait_until(lambda: count("#attachments img"))
        say(browser, "One")
        wait_until(lambda: "tokens" in "".join(texts(browser, ".note")))
        browser.refresh()
        wait_until(lambda: browser.find_element(By.ID, "message").is_displayed())
        assert (count(".user img"), count("#attachments img")) == (1, 0)

        for file in (b"not an image", seeing.saved(SCREEN)):
            browser.execute_script(PASTE, list(file))
        wait_until(lambda: count("#attachments img") == 2)
        say(browser, "Two")
        wait_until(lambda: "reads PNG" in texts(browser, ".note")[-1] and count("#attachments img") == 2)
        browser.find_element(By.CSS_SELECTOR, "#attachments button").click()
        say(browser, "")
        wait_until(lambda: len(worker.prompt.images) == 2)
        assert [placed.image.pixels for placed in worker.prompt.images] == [PHOTO.tobytes(), SCREEN.tobytes()]
