"""Other sites, in headless Chromium. Every name under `.test` resolves to loopback there."""

import asyncio
import contextlib
import shutil
import ssl
import subprocess
import threading

import aiohttp
import pytest
from aiohttp import web
from selenium.webdriver.common.by import By

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from tests.services.gateway.scripted import ScriptedWorker, free_port, gateway_for, wait_until
from tests.services.page.test_page import say, texts

POST = "fetch(url + '/v1/completions', {method: 'POST', body: '{\"prompt\": \"a\"}', %s})"
FORM = """
    const form = document.createElement('form');
    Object.assign(form, {method: 'POST', action: url + '/reset_prefix_cache'});
    document.body.append(form);
    form.submit()"""
SANDBOXED = """
    const frame = Object.assign(document.createElement('iframe'), {sandbox: 'allow-scripts'});
    frame.srcdoc = `<script>fetch('${url}/reset_prefix_cache', {method: 'POST', mode: 'no-cors'})</script>`;
    document.body.append(frame)"""


@contextlib.contextmanager
def site(handler, tls=None):
    """Serve every path with the handler, and yield the port."""
    app, loop, port = web.Application(), asyncio.new_event_loop(), free_port()
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, shutdown_timeout=1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield port
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


@pytest.fixture(scope="module")
def other_port():
    async def page(request):
        return web.Response(text="<body>Another site</body>", content_type="text/html")

    with site(page) as port:
        yield port


@pytest.fixture(scope="module")
def model(smollm):
    return load_model(smollm, "m", GatewaySettings())


@pytest.fixture
def worker(model):
    worker = ScriptedWorker()
    worker.says = model.tokenizer.encode("Hello there<|im_end|>", add_special_tokens=False)
    return worker


def chats(browser):
    wait_until(lambda: texts(browser, "#workers tr"))
    say(browser, "Hi")
    return wait_until(lambda: "Hello there" in texts(browser, "body")[0])


@pytest.mark.parametrize("name", ["other.test", "127.0.0.1"])
def test_a_page_of_another_origin_makes_nothing_run(browser, model, worker, other_port, name):
    scripts = [
        POST % "mode: 'no-cors'",
        POST % "mode: 'no-cors', referrerPolicy: 'no-referrer'",
        POST % "headers: {'X-Baton-Page': '1'}",
        "navigator.sendBeacon(url + '/reset_prefix_cache')",
        "new Image().src = url + '/status'",
        SANDBOXED,
        FORM,
    ]
    with gateway_for(model, [worker]) as gateway:
        for count, script in enumerate(scripts, 1):
            browser.get(f"http://{name}:{other_port}")
            browser.execute_script(f"const url = arguments[0]; {script}", gateway.url)
            counted = f'{{code="origin_not_allowed",status="403"}} {count}.0'
            wait_until(lambda counted=counted: counted in gateway.http.get("/metrics").text)
        assert worker.received.empty()


def test_a_page_of_an_allowed_origin_reads_its_answer(browser, model, worker, other_port):
    origin = f"http://other.test:{other_port}"
    with gateway_for(model, [worker], allowed_origins=(origin,), api_key="sesame") as gateway:
        browser.get(origin)
        call = POST % "headers: {Authorization: 'Bearer sesame'}"
        reply = browser.execute_script(f"const url = arguments[0]; return (await {call}).json()", gateway.url)
        assert reply["choices"][0]["text"] == "Hello there"


def test_a_link_from_another_site_opens_a_page_that_works(browser, model, worker, other_port):
    with gateway_for(model, [worker]) as gateway:
        browser.get(f"http://other.test:{other_port}")
        browser.execute_script("document.body.innerHTML = `<a href='${arguments[0]}'>Baton</a>`", gateway.url)
        browser.find_element(By.TAG_NAME, "a").click()
        assert chats(browser)


def test_a_name_that_is_rebound_to_loopback_is_refused_unless_allowed(browser, model, worker):
    with gateway_for(model, [worker], allowed_hosts=("mine.test",)) as gateway:
        browser.get(f"http://mine.test:{gateway.port}")
        assert chats(browser)
    worker = ScriptedWorker()
    with gateway_for(model, [worker]) as gateway:
        browser.get(f"http://rebound.test:{gateway.port}")
        assert "--allowed-hosts" in browser.page_source
        assert browser.execute_script(f"const url = ''; return (await {POST % ''}).status") == 403
        assert worker.received.empty()


@pytest.mark.parametrize("keeps_host", [False, True])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_page_works_behind_a_proxy(browser, model, worker, tmp_path, scheme, keeps_host):
    async def forward(request):
        headers = {name: value for name, value in request.headers.items() if keeps_host or name != "Host"}
        url, content = gateway.url + request.path, await request.read()
        async with aiohttp.request(request.method, url, headers=headers, data=content) as reply:
            return web.Response(body=await reply.read(), status=reply.status, content_type=reply.content_type)

    tls = None
    if scheme == "https":
        if not shutil.which("openssl"):
            pytest.skip("openssl is not on PATH")
        command = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=proxy.test -keyout key -out certificate"
        )
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    names = ("proxy.test",) if keeps_host else ()
    with gateway_for(model, [worker], allowed_hosts=names) as gateway, site(forward, tls) as port:
        browser.get(f"{scheme}://proxy.test:{port}")
        assert chats(browser)
        browser.get("about:blank")
