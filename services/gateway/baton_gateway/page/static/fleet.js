// The workers, the fields in which they differ, and the totals.
"use strict";

const STATE_TONES = { ready: "good", draining: "warn", connecting: "warn" };

function workerRow(worker) {
  const alive = worker.fingerprint !== null;
  const cell = (content, attributes = {}) => html("td", attributes, ...(alive ? content() : ["–"]));
  return html(
    "tr",
    {},
    html("td", {}, worker.role),
    html("td", {}, html("code", {}, worker.address)),
    html("td", {}, html("span", { class: `badge ${STATE_TONES[worker.state] ?? "bad"}` }, worker.state)),
    cell(() => [`${worker.backend} (${worker.fingerprint_fields.numerics.device})`]),
    cell(() => [html("code", { title: worker.fingerprint }, worker.fingerprint.slice(0, 12))]),
    cell(() => [count(worker.running)], { class: "number" }),
    cell(() => [count(worker.waiting)], { class: "number" }),
    cell(() => [
      html("meter", { max: worker.blocks_total, value: worker.blocks_in_use }),
      `${count(worker.blocks_in_use)} of ${count(worker.blocks_total)}`,
    ]),
  );
}

function* leaves(fields, prefix = "") {
  for (const [name, value] of Object.entries(fields)) {
    if (value !== null && typeof value === "object") yield* leaves(value, `${prefix}${name}.`);
    else yield [prefix + name, String(value)];
  }
}

function* differences(workers) {
  const holders = new Map(); // field -> value -> workers
  for (const worker of workers.filter((one) => one.fingerprint_fields)) {
    for (const [field, value] of leaves({ ...worker.fingerprint_fields, context_limit: worker.context_limit })) {
      const values = holders.get(field) ?? new Map();
      holders.set(field, values.set(value, [...(values.get(value) ?? []), `${worker.role} ${worker.address}`]));
    }
  }
  for (const [field, values] of holders) {
    if (values.size === 1) continue;
    const lines = [...values].map(([value, names]) =>
      html("div", {}, html("code", {}, value), html("span", { class: "quiet" }, ` on ${names.join(", ")}`)),
    );
    yield html("div", {}, html("strong", { class: "warn" }, `Workers differ in ${field}`), ...lines);
  }
}

function byReason(counts) {
  const reasons = Object.entries(counts).map(([reason, number]) => `${reason} ${count(number)}`);
  const total = Object.values(counts).reduce((sum, number) => sum + number, 0);
  return total ? `${count(total)} (${reasons.join(", ")})` : "0";
}

function showFleet(status, scrape) {
  const prompts = scrape.value("baton_prompt_tokens_total");
  const cached = scrape.value("baton_cached_prompt_tokens_total");
  const totals = {
    "Requests in flight": count(scrape.value("baton_requests_in_flight")),
    "Finished": count(scrape.value('baton_requests_total{outcome="finished"}')),
    "Resumed": count(status.resumed),
    "Prompt tokens cached": prompts ? `${Math.round((100 * cached) / prompts)}%` : "–",
    "Transfers accepted": count(status.transfers.accepted),
    "Recomputed": byReason(status.transfers.recomputed),
    "Rejected": byReason(status.transfers.rejected),
  };
  show(byId("workers"), status.workers.map(workerRow));
  show(byId("differences"), [...differences(status.workers)]);
  show(
    byId("totals"),
    Object.entries(totals).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
}
