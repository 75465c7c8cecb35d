import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings

_QUIET = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--ignore-certificate-errors",  # the TLS proxy that a test sets up signs its own
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for argument in (*_QUIET, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"):
        options.add_argument(argument)
    if os.geteuid() == 0:  # Chromium does not start as root otherwise
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


@pytest.fixture(scope="module")
def model(smollm):
    return load_model(Path(smollm), "<i>a model</i>", GatewaySettings())


@pytest.fixture
def blank_afterwards(browser):
    """Replace the tab, so that neither its stored chat nor its emulated screen reaches the next test."""
    yield
    used = browser.current_window_handle
    browser.switch_to.new_window("tab")
    fresh = browser.current_window_handle
    browser.switch_to.window(used)
    browser.close()
    browser.switch_to.window(fresh)
    browser.get_log("browser")


@pytest.fixture(params=[(1366, 650), (360, 640)], ids=["laptop", "phone"])
def screen_width(request, browser):
    width, height = request.param
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 400}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    return width
