// Polls the gateway to refresh the page, and asks for the API key after a 401.
"use strict";

const POLL_MILLISECONDS = 1000;

const phase = (name) => (interval) => interval.mean("baton_first_token_phase_seconds", `{phase="${name}"}`);
const plots = [
  new Plot(byId("throughput"), formatRounded, 10, { mean: (interval) => interval.rate("baton_generated_tokens_total") }),
  new Plot(byId("first-token"), formatDuration, 0.01, {
    total: (interval) => interval.mean("baton_time_to_first_token_seconds"),
    prefill: phase("prefill"),
    queue: phase("queue"),
    transfer: phase("transfer"),
  }),
  // Accepted drafts arrive in a burst, which pulls the median gap to nearly zero. The mean follows the speed.
  new Plot(byId("token-gap"), formatDuration, 0.01, {
    "mean": (interval) => interval.mean("baton_token_gap_seconds"),
    "99th percentile": (interval) => interval.quantile("baton_token_gap_seconds", 0.99),
  }),
];

function showHealth(text, tone) {
  Object.assign(byId("health"), { textContent: text, className: `badge ${tone}` });
}

async function refresh(previous) {
  const [status, models, scrape] = await Promise.all([
    callGateway("status").then((response) => response.json()),
    callGateway("v1/models").then((response) => response.json()),
    callGateway("metrics").then(async (response) => new Scrape(await response.text())),
  ]);
  const [{ id, max_model_len }] = models.data;
  byId("model").textContent = max_model_len ? `${id} · ${formatCount(max_model_len)} tokens of context` : id;
  showHealth(...health(status));
  const sameRun = previous && scrape.value("baton_uptime_seconds") > previous.value("baton_uptime_seconds");
  showFleet(status, scrape, sameRun ? previous : scrape);
  for (const plot of plots) plot.add(sameRun ? [previous, scrape] : null);
  return scrape;
}

function askForKey() {
  const [form, box] = [byId("login"), byId("key")];
  showHealth("locked", "warn");
  const wrong = Boolean(apiKey.get());
  byId("login-note").textContent = wrong ? "That key is wrong." : "It is kept until this tab is closed.";
  byId("login-note").className = wrong ? "bad" : "quiet";
  box.setAttribute("aria-invalid", wrong);
  form.hidden = false;
  box.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      apiKey.set(box.value.trim());
      box.value = "";
      form.hidden = true;
      resolve();
    };
  });
}

async function watch() {
  const main = document.querySelector("main");
  let scrape = null;
  for (;;) {
    try {
      scrape = await refresh(scrape);
      main.hidden = false;
    } catch (error) {
      scrape = null;
      for (const plot of plots) plot.add(null);
      if (error.status === 401) {
        main.hidden = true;
        await askForKey();
        continue;
      }
      showHealth("the gateway does not answer", "bad");
      console.warn(error);
    }
    main.classList.toggle("stale", !scrape);
    byId("outage").hidden = Boolean(scrape);
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

new Chat();
watch();
