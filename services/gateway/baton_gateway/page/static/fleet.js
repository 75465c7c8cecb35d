// Renders the table of workers, their problems, and the totals.
"use strict";

const STATE_TONES = { ready: "good", standby: "warn", draining: "warn", connecting: "warn" };

const blocksInUse = ({ blocks_in_use, blocks_total }) => [
  html("meter", { max: blocks_total, value: blocks_in_use }),
  `${formatCount(blocks_in_use)} of ${formatCount(blocks_total)}`,
];

function workerRow(worker) {
  const alive = worker.fingerprint !== null;
  const state = worker.standby ? "standby" : worker.state;
  const cell = (content, attributes = {}) => html("td", attributes, ...(alive ? content() : ["–"]));
  return html(
    "tr",
    {},
    html("td", {}, worker.role),
    html("td", {}, html("code", {}, worker.address)),
    html("td", {}, html("span", { class: `badge ${STATE_TONES[state] ?? "bad"}` }, state)),
    cell(() => [`${worker.backend} (${worker.device})${worker.ranks > 1 ? `, ${worker.ranks} ranks` : ""}`]),
    cell(() => [html("code", { title: worker.fingerprint }, worker.fingerprint.slice(0, 12))]),
    cell(() => [formatCount(worker.running)], { class: "number" }),
    cell(() => [formatCount(worker.waiting)], { class: "number" }),
    cell(() => (worker.blocks_total ? blocksInUse(worker) : ["–"])), // an encoder has no KV
  );
}

// Returns the text and the colour class of the health badge.
function health({ task, state, workers, fingerprints }) {
  if (state === "draining") return ["draining", "warn"];
  if (state !== "serving") return [fingerprints.length ? state : task === "generate" ? "no decode worker" : "no worker", "bad"];
  const ready = workers.filter((worker) => worker.state === "ready" && !worker.standby).length;
  if (ready < workers.length) return [`serving with ${ready} of ${workers.length} workers`, "warn"];
  return workers.some((worker) => worker.unreachable.length) ? ["serving with a dead link", "warn"] : ["serving", "good"];
}

const notice = (title, ...lines) =>
  html("div", {}, html("strong", { class: "warn" }, title), ...lines.map((line) => html("div", {}, ...[line].flat())));

function* problems({ state, reason, workers, served_fingerprint }) {
  if (reason) yield notice(`The server is ${state}`, reason);
  if (state !== "unavailable" && served_fingerprint && workers.some((worker) => worker.standby)) {
    yield notice(
      `New requests get the fingerprint ${served_fingerprint.slice(0, 12)}`,
      "Workers with another one stand by. They finish their requests, and take those that ask for their fingerprint.",
    );
  }
  for (const { role, address, reason, unreachable } of workers) {
    if (reason) yield notice(`The ${role} worker at ${address} is not used`, reason);
    for (const decode of unreachable) {
      yield notice(`The link from ${address} to ${decode} is dead`, "It is avoided until it has been connected again.");
    }
  }
}

// Says what a difference between workers does to requests.
function consequence(field, values, task) {
  if (task !== "generate") return "Workers that differ may give different results, so only one kind gets new requests.";
  if (field === "context_limit") return "Requests get the smallest limit among the ready decode workers.";
  const numValuesOn = (role) => Object.values(values).filter((names) => names.some((name) => name.startsWith(role))).length;
  const sentences = [];
  if (numValuesOn("prefill") && numValuesOn("decode")) {
    sentences.push(
      "A decode worker does not use KV from a prefill worker that differs. It computes the prompt itself, which slows " +
        "its other answers, or under --on-mismatch reject the request fails with a 409.",
    );
  }
  if (numValuesOn("decode") > 1) {
    sentences.push("Decode workers that differ may give different answers, so only one kind gets new requests.");
  }
  return sentences.join(" ") || "A decode worker will use KV only from the prefill workers that match it.";
}

function difference({ field, set_by, values }, task) {
  const lines = Object.entries(values).map(([value, names]) => [
    html("code", {}, value),
    html("span", { class: "quiet" }, ` on ${names.join(", ")}`),
  ]);
  return notice(`Workers differ in ${field}`, ...lines, consequence(field, values, task), `Check ${set_by}.`);
}

function byReason(counts) {
  const reasons = Object.entries(counts)
    .filter(([, number]) => number)
    .map(([reason, number]) => `${reason} ${formatCount(number)}`);
  const total = Object.values(counts).reduce((sum, number) => sum + number, 0);
  return total ? `${formatCount(total)} (${reasons.join(", ")})` : "0";
}

function speculation(workers) {
  const total = (name) => workers.reduce((sum, worker) => sum + (worker.counters?.[name] ?? 0), 0);
  const [drafted, spent] = [total("drafted_tokens"), total("speculative_microseconds")];
  if (!drafted) return "–";
  const gain = spent ? `, ${(total("replaced_microseconds") / spent).toFixed(1)}× as fast` : "";
  return `${Math.round((100 * total("accepted_draft_tokens")) / drafted)}%${gain}`;
}

// Lists the workers that ran draft tokens between two scrapes.
function drafting(scrape, previous) {
  const drafters = scrape.series("baton_worker_drafted_tokens_total").filter(({ value }) => value);
  const active = drafters.filter(({ series, value }) => value > previous.value(series));
  if (active.length) return `drafting on ${active.map(({ labels }) => labels.worker).join(", ")}`;
  return drafters.length ? "not drafting now" : "no drafts so far";
}

function showSystemFingerprint(fingerprint) {
  const line = byId("system-fingerprint");
  line.hidden = !fingerprint;
  const label = html("span", { class: "quiet" }, "system_fingerprint, for the API and --require-fingerprint: ");
  updateChildren(line, [label, html("code", {}, fingerprint ?? "")]);
}

function showFleet(status, scrape, previous) {
  const prompts = scrape.value("baton_prompt_tokens_total");
  const cached = scrape.value("baton_cached_prompt_tokens_total");
  const totals = {
    "Requests in flight": formatCount(scrape.value("baton_requests_in_flight")),
    "Finished": formatCount(status.requests.finished),
    "Failed": formatCount(status.requests.failed),
    "Resumed": formatCount(status.resumed),
    "Workers lost": byReason(status.lost_workers),
    "Restarts": byReason(status.restarts),
  };
  const ofGeneration = {
    "Prompt tokens cached": prompts ? `${Math.round((100 * cached) / prompts)}%` : "–",
    "Speculation": drafting(scrape, previous),
    "Drafts accepted": speculation(status.workers),
    "Transfers accepted": formatCount(status.transfers.accepted),
    "Recomputed": byReason(status.transfers.recomputed),
    "Rejected": byReason(status.transfers.rejected),
  };
  showSystemFingerprint(status.system_fingerprint);
  updateChildren(byId("workers"), status.workers.map(workerRow));
  updateChildren(byId("problems"), [...problems(status)]);
  updateChildren(byId("differences"), status.differences.map((each) => difference(each, status.task)));
  updateChildren(
    byId("totals"),
    Object.entries({ ...totals, ...(status.task === "generate" && ofGeneration) }).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
}
