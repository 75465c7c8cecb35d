"""What the page says of failures, mismatches and speculation, in headless Chromium."""

import uuid

import pytest
from selenium.webdriver.common.by import By

from baton_engine.pooling.settings import PoolingSettings
from baton_engine.settings import EngineSettings
from baton_gateway.deployment import EncoderSetup
from baton_gateway.pooling.model import PoolingModel
from baton_gateway.settings import GatewaySettings
from tests.baton.test_llm_pooling import write
from tests.services.gateway.scripted import ScriptedWorker, gateway_for, wait_until
from tests.services.page.test_page import texts, visit

pytestmark = pytest.mark.usefixtures("blank_afterwards")


def totals(browser):
    return dict(zip(texts(browser, "#totals dt"), texts(browser, "#totals dd"), strict=True))


def test_a_request_that_gets_no_worker_shows_as_failed(browser, model):
    decode = ScriptedWorker()
    decode.frozen = True
    with gateway_for(model, [decode], ready=False, worker_wait=0) as gateway:
        visit(browser, gateway)
        assert texts(browser, "#health.bad") == ["no decode worker"]
        assert gateway.chat().status_code == 503
        assert gateway.http.get("/nowhere").status_code == 404
        wait_until(lambda: totals(browser)["Failed"] == "1")


def test_workers_are_not_lost_when_the_gateway_was_away(browser, model):
    decode = ScriptedWorker()
    with gateway_for(model, [decode]) as gateway:
        visit(browser, gateway)
        assert texts(browser, "#outage") == []
        decode.session = uuid.uuid4().hex  # as a worker does after its gateway has been silent
        wait_until(lambda: gateway.status()["workers"][0].get("session") == decode.session)
        assert gateway.status()["lost_workers"]["decode"] == 0
    wait_until(lambda: texts(browser, "#outage"))
    assert totals(browser)["Workers lost"] == "0"


@pytest.mark.parametrize(
    ("role", "consequence"), [("prefill", "computes the prompt"), ("decode", "only one kind")]
)
def test_a_mismatch_says_what_follows_from_it(browser, model, role, consequence):
    with gateway_for(model, [ScriptedWorker(), ScriptedWorker(role, model="b")]) as gateway:
        visit(browser, gateway)
        assert consequence in texts(browser, "#differences")[0]


def test_an_unavailable_server_shows_its_reason_and_its_system_fingerprint(browser, model):
    script = """
        const [fields, realFetch] = [arguments[0], fetch];
        window.fetch = async (path, options) => {
          const response = await realFetch(path, options);
          if (path !== "status") return response;
          return Response.json({ models: [{ ...(await response.json()), ...fields }] });
        };
    """
    with gateway_for(model, [ScriptedWorker()]) as gateway:
        visit(browser, gateway)
        assert texts(browser, "#health.good") == ["serving"]
        browser.execute_script(
            script, {"state": "unavailable", "reason": "No match.", "system_fingerprint": "fp"}
        )
        wait_until(lambda: texts(browser, "#health.bad") == ["unavailable"])
        assert texts(browser, "#problems div div") == ["No match."]
        assert texts(browser, "#system-fingerprint code") == ["fp"]


def test_drafts_are_named_and_their_bursts_do_not_hide_the_gap(browser, model):
    script = """
        const [before, after] = arguments[0].map((text) => new Scrape(text));
        const gaps = plots.find(({ legend }) => legend.parentNode.id === "token-gap");
        gaps.points = [];
        gaps.add([before, after]);
        const states = [[before, before], [after, before], [after, after]].map((pair) => drafting(...pair));
        return [gaps.legend.firstChild.textContent, states];
    """

    def reading(steps):
        """Each step takes 300 ms and gives four tokens, three of them drafts."""
        series = {
            'worker_drafted_tokens_total{role="decode",worker="d:1"}': 3 * steps,
            'token_gap_seconds_bucket{le="0.001"}': 3 * steps,
            'token_gap_seconds_bucket{le="0.3"}': 4 * steps,
            "token_gap_seconds_count": 4 * steps,
            "token_gap_seconds_sum": 0.3 * steps,
        }
        return "".join(f"baton_{name} {value}\n" for name, value in series.items())

    with gateway_for(model, [ScriptedWorker()]) as gateway:
        visit(browser, gateway)
        gap, states = browser.execute_script(script, [reading(0), reading(10)])
    assert (gap, states) == ("mean 75 ms", ["no drafts so far", "drafting on d:1", "not drafting now"])


def test_every_model_is_shown_with_its_own_fleet_and_figures(browser, model, tmp_path, cache_folder):
    write(tmp_path, "bert", "reranker")
    source, name = EngineSettings(cache_dir=cache_folder), 'a "reranker"'
    reranker = PoolingModel(tmp_path, name, GatewaySettings(), source, PoolingSettings())
    with gateway_for(model, [ScriptedWorker()], others=[EncoderSetup(reranker, [])]) as gateway:
        visit(browser, gateway)
        assert texts(browser, "#health.warn") == ["serving 1 of 2 models"]
        assert texts(browser, "#model-rows button") == [model.name, name]
        assert texts(browser, "#model-rows .badge") == ["serving", "no worker"]
        browser.find_elements(By.CSS_SELECTOR, "#model-rows button")[1].click()
        assert texts(browser, "#fleet-title, #chat-title") == [f"Chat with {model.name}", f"Fleet of {name}"]
        assert texts(browser, "#problems div div") == ["No prefill worker is ready."]
        assert texts(browser, "figure h2") == ["Tokens encoded a second", "Time of a request"]
        script = "return [...new Scrape(lastPoll.metrics, arguments[0]).samples]"
        of_chat, of_reranker = (dict(browser.execute_script(script, each)) for each in (model.name, name))
        assert (of_chat["baton_fingerprints"], of_reranker["baton_fingerprints"]) == (1, 0)
        assert 'baton_request_duration_seconds_bucket{le="0.001"}' in of_reranker
        assert browser.get_log("browser") == []
