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
  new Plot(byId("encoded"), formatRounded, 10, { mean: (interval) => interval.rate("baton_prompt_tokens_total") }),
  new Plot(byId("duration"), formatDuration, 0.01, {
    "mean": (interval) => interval.mean("baton_request_duration_seconds"),
    "99th percentile": (interval) => interval.quantile("baton_request_duration_seconds", 0.99),
  }),
];

let lastPoll = null;
const picker = new ModelPicker(() => {
  for (const plot of plots) plot.clear();
  show(lastPoll, null);
});

function showHealth(text, tone) {
  Object.assign(byId("health"), { textContent: text, className: `badge ${tone}` });
}

async function poll() {
  const [status, cards, metrics] = await Promise.all([
    callGateway("status").then((response) => response.json()),
    callGateway("v1/models").then((response) => response.json()),
    callGateway("metrics").then((response) => response.text()),
  ]);
  return { models: status.models, cards: cards.data, metrics };
}

function show({ models, cards, metrics }, previousPoll) {
  picker.show(models);
  const { name } = picker.chosen;
  const limit = cards.find(({ id }) => id === name).max_model_len;
  byId("model").textContent = limit ? `${name} · ${formatCount(limit)} tokens of context` : name;
  showHealth(...overallHealth(models));
  const [scrape, previous] = [new Scrape(metrics, name), previousPoll && new Scrape(previousPoll.metrics, name)];
  const sameRun = previous && scrape.value("baton_uptime_seconds") > previous.value("baton_uptime_seconds");
  showFleet(picker.chosen, scrape, sameRun ? previous : scrape);
  for (const plot of plots) plot.add(sameRun ? [previous, scrape] : null);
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
  let isAnswering = false;
  for (;;) {
    try {
      const previous = isAnswering ? lastPoll : null;
      lastPoll = await poll();
      show(lastPoll, previous);
      isAnswering = true;
      main.hidden = false;
    } catch (error) {
      isAnswering = false;
      for (const plot of plots) plot.add(null);
      if (error.status === 401) {
        main.hidden = true;
        await askForKey();
        continue;
      }
      showHealth("the gateway does not answer", "bad");
      console.warn(error);
    }
    main.classList.toggle("stale", !isAnswering);
    byId("outage").hidden = isAnswering;
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

new Chat();
watch();
