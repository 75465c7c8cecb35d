// The chat box. Its conversation is kept in sessionStorage, so it survives a reload and ends with the tab.
"use strict";

const CHAT_STORAGE_KEY = "baton-chat";
const CONTEXT_FULL_ADVICE = "The context is full. Start a new chat to go on.";

const IMAGE_TYPES = "image/png,image/jpeg,image/webp,image/gif";

function questionOf({ question, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
}

// Many templates insist that roles alternate, so a question without an answer is left out.
const historyOf = (turns) =>
  turns
    .filter((turn) => turn.answer)
    .flatMap((turn) => [questionOf(turn), { role: "assistant", content: turn.answer }]);

// The images that go with the next message. They are picked, pasted into the box, or dropped on the chat.
class Attachments {
  constructor(box, urls) {
    const picker = html("input", { id: "image-picker", type: "file", accept: IMAGE_TYPES, multiple: "", hidden: "" });
    const button = html("button", { id: "attach", type: "button", class: "plain", "aria-label": "Add an image" }, "+");
    this.tray = html("div", { id: "attachments" });
    box.before(picker, button);
    box.form.before(this.tray);
    this.set(urls);
    button.addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.add([...picker.files]);
      picker.value = "";
    });
    // A spreadsheet's cells are copied as text and as a picture, and it is the text that is meant.
    box.addEventListener("paste", ({ clipboardData }) => {
      if (!clipboardData.getData("text/plain")) this.add([...clipboardData.files]);
    });
    for (const kind of ["dragover", "drop"]) {
      byId("chat").addEventListener(kind, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        if (kind === "drop") this.add([...event.dataTransfer.files]);
      });
    }
  }

  async add(files) {
    for (const file of files) {
      const reader = new FileReader();
      await new Promise((onloadend) => Object.assign(reader, { onloadend }).readAsDataURL(file));
      if (reader.result) this.set([...this.urls, reader.result]);
    }
  }

  set(urls) {
    this.urls = urls;
    const buttons = urls.map((url, index) => {
      const button = html("button", { type: "button", class: "plain", title: "Remove" }, thumbnail(url), "\u00d7");
      button.addEventListener("click", () => this.set(urls.filter((_, other) => other !== index)));
      return button;
    });
    this.tray.replaceChildren(...buttons);
  }
}

class Chat {
  constructor() {
    const saved = JSON.parse(sessionStorage.getItem(CHAT_STORAGE_KEY)) ?? { turns: [], draft: "" };
    this.turns = saved.turns;
    this.controller = null; // the AbortController of the reply that is streaming
    this.box = byId("message");
    this.box.value = saved.draft;
    this.attachments = new Attachments(this.box, saved.images ?? []);
    this.transcript = new Transcript(byId("turns"));
    for (const turn of this.turns) this.transcript.add(turn, false);
    this.listen(byId("composer"));
  }

  listen(form) {
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.controller) this.controller.abort();
      else if (this.box.value.trim() || this.attachments.urls.length) this.send();
    });
    // Send and Stop are one button, so the second click of a double click would undo the first.
    byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    this.box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.controller) form.requestSubmit();
    });
    this.box.addEventListener("input", () => this.fitBox());
    byId("new-chat").addEventListener("click", () => this.startNew());
    // A phone may discard a hidden tab without a pagehide event.
    document.addEventListener("visibilitychange", () => this.save());
    addEventListener("pagehide", () => this.save());
    // The box has no size until the page is shown, which is when a restored draft can be measured.
    new ResizeObserver(() => requestAnimationFrame(() => this.fitBox())).observe(byId("chat"));
  }

  startNew() {
    this.controller?.abort();
    this.turns = [];
    this.transcript.clear();
    this.save();
    this.box.focus();
  }

  save() {
    const [turns, last] = [[...this.turns], this.turns.at(-1)];
    let [draft, images] = [this.box.value, this.attachments.urls];
    if (this.controller && last) {
      turns[turns.length - 1] = { ...last, note: "Stopped, because the page was left or reloaded." };
      [draft, images] = [this.draftAfter(last), this.imagesAfter(last)];
    }
    try {
      sessionStorage.setItem(CHAT_STORAGE_KEY, JSON.stringify({ turns, draft, images }));
    } catch {
      // The chat exceeds the browser's quota. An older copy must not come back in its place.
      sessionStorage.removeItem(CHAT_STORAGE_KEY);
    }
  }

  // A question without an answer goes back to the box, ready to be sent again.
  draftAfter(turn) {
    return turn.answer ? this.box.value : [turn.question, this.box.value].filter(Boolean).join("\n");
  }

  imagesAfter(turn) {
    return [...(turn.answer ? [] : turn.images), ...this.attachments.urls];
  }

  async send() {
    const images = this.attachments.urls;
    const turn = { question: this.box.value, images, reasoning: "", answer: "", note: "", isFailed: false };
    const history = historyOf(this.turns);
    this.turns.push(turn);
    this.setController(new AbortController());
    this.setDraft("");
    this.attachments.set([]);
    this.transcript.add(turn, true);
    this.transcript.showEnd();
    try {
      turn.note = await this.stream([...history, questionOf(turn)], turn);
    } catch (error) {
      // The gateway advises shortening the prompt, which is right only for a chat's first message.
      const isContextFull = error.code === "context_length_exceeded" && history.length > 0;
      turn.isFailed = !this.controller.signal.aborted;
      turn.note = !turn.isFailed ? "Stopped." : isContextFull ? CONTEXT_FULL_ADVICE : error.message;
    }
    this.setController(null);
    if (this.turns.includes(turn)) this.finish(turn);
  }

  finish(turn) {
    if (!turn.answer) this.setDraft(this.draftAfter(turn));
    this.attachments.set(this.imagesAfter(turn));
    if (!turn.answer && turn.reasoning) turn.note += " There was no answer, so the model will not see this turn again.";
    this.transcript.redrawLast(turn, false);
    if (turn.isFailed) this.transcript.showEnd();
    this.save();
  }

  setController(controller) {
    this.controller = controller;
    byId("send").textContent = controller ? "Stop" : "Send";
  }

  setDraft(text) {
    this.box.value = text;
    this.fitBox();
  }

  fitBox() {
    const box = this.box;
    if (!box.scrollHeight) return; // a hidden box measures nothing, and would come into view collapsed
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
    this.transcript.follow();
  }

  // Streams a reply into the turn, and returns a summary of its length and timing.
  async stream(messages, turn) {
    const [sent, { signal }] = [performance.now(), this.controller];
    const { model } = byId("chat").dataset;
    const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true } });
    const response = await callGateway("v1/chat/completions", { method: "POST", body, signal });
    let [firstTokenAt, isContextFull] = [null, false];
    for await (const { error, choices, usage } of serverSentEvents(response)) {
      signal.throwIfAborted();
      if (error) throw new Error(error.message);
      if (!choices.length) {
        const [first, all] = [firstTokenAt, performance.now()].map((time) => formatDuration((time - sent) / 1000));
        const summary = `${formatCount(usage.completion_tokens)} tokens: the first after ${first}, all after ${all}.`;
        return isContextFull ? `${summary} ${CONTEXT_FULL_ADVICE}` : summary;
      }
      const [{ delta, finish_reason }] = choices;
      if (delta.reasoning_content || delta.content || finish_reason) firstTokenAt ??= performance.now();
      turn.reasoning += delta.reasoning_content ?? "";
      turn.answer += delta.content ?? "";
      this.transcript.scheduleRedraw(turn);
      isContextFull ||= finish_reason === "length";
    }
    throw new Error("The reply was cut off.");
  }
}
