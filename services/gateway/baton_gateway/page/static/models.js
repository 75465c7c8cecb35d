// Renders the table of a server's models, and remembers the one whose fleet and plots are shown.
"use strict";

class ModelPicker {
  constructor(onChange) {
    this.models = [];
    this.chosenName = null;
    // The rows are replaced as their figures change, so the listener is on the table.
    byId("model-rows").addEventListener("click", ({ target }) => {
      const name = target.closest("tr")?.dataset.name;
      if (name === undefined || name === this.chosen.name) return;
      this.chosenName = name;
      onChange();
    });
  }

  get chosen() {
    return this.models.find(({ name }) => name === this.chosenName) ?? this.models[0];
  }

  // The model that the chat box talks to: the chosen one if it generates, and otherwise the first that does.
  get chatModel() {
    return [this.chosen, ...this.models].find((model) => model?.task === "generate");
  }

  show(models) {
    this.models = models;
    const areSeveral = models.length > 1;
    byId("models").hidden = !areSeveral;
    byId("chat").hidden = !this.chatModel;
    if (areSeveral && this.chatModel) byId("chat").dataset.model = this.chatModel.name;
    else delete byId("chat").dataset.model;
    byId("chat-title").textContent = areSeveral && this.chatModel ? `Chat with ${this.chatModel.name}` : "Chat";
    byId("fleet-title").textContent = areSeveral ? `Fleet of ${this.chosen.name}` : "Fleet";
    for (const figure of document.querySelectorAll("figure[data-generates]")) {
      figure.hidden = (figure.dataset.generates === "yes") !== (this.chosen.task === "generate");
    }
    updateChildren(byId("model-rows"), areSeveral ? models.map((model) => this.row(model)) : []);
  }

  row(model) {
    const [text, tone] = health(model);
    return html(
      "tr",
      { "data-name": model.name },
      html("td", {}, html("button", { class: "plain", "aria-pressed": model === this.chosen }, model.name)),
      html("td", {}, model.task),
      html("td", {}, html("span", { class: `badge ${tone}` }, text)),
      html("td", {}, html("code", {}, model.system_fingerprint ?? "–")),
      html("td", { class: "number" }, formatCount(model.requests.finished)),
      html("td", { class: "number" }, formatCount(model.requests.failed)),
    );
  }
}

// Returns the text and the colour class of the health badge for a whole server.
function overallHealth(models) {
  const serving = models.filter(({ state }) => state === "serving");
  if (serving.length && serving.length < models.length) {
    return [`serving ${serving.length} of ${models.length} models`, "warn"];
  }
  return models.map(health).find(([, tone]) => tone !== "good") ?? ["serving", "good"];
}
