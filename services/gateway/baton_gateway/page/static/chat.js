// The chat box. Its conversation is kept only in this tab.
"use strict";

class Chat {
  constructor() {
    this.messages = [];
    this.controller = null; // the AbortController of the reply that is streaming
    const [form, box] = [byId("composer"), byId("message")];
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.controller) this.controller.abort();
      else if (box.value.trim()) this.send(box);
    });
    box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.controller) form.requestSubmit();
    });
    box.addEventListener("input", () => this.resizeBox(box));
    byId("clear").addEventListener("click", () => {
      this.controller?.abort();
      this.messages = [];
      byId("turns").replaceChildren();
    });
  }

  async send(box) {
    const [messages, question] = [this.messages, { role: "user", content: box.value }];
    const [reasoning, answer, note] = ["reasoning", "answer", "note quiet"].map((name) => html("div", { class: name }));
    const thoughts = html("details", { open: "" }, html("summary", {}, "Reasoning"), reasoning);
    const questionNode = html("div", { class: "user" }, question.content);
    this.resizeBox(box, "");
    this.append(byId("turns"), questionNode, html("div", {}, thoughts, answer, note));
    byId("composer").scrollIntoView({ block: "nearest" });
    this.controller = new AbortController();
    byId("send").textContent = "Stop";
    try {
      this.append(note, await this.stream([...messages, question], reasoning, answer));
    } catch (error) {
      const stopped = this.controller.signal.aborted;
      note.classList.toggle("bad", !stopped);
      this.append(note, stopped ? "Stopped." : error.message);
    }
    if (answer.textContent) {
      messages.push(question, { role: "assistant", content: answer.textContent });
    } else if (questionNode.isConnected) {
      // Many templates insist that roles alternate, so a question without an answer goes back to the box.
      questionNode.remove();
      thoughts.remove();
      this.resizeBox(box, [question.content, box.value].filter(Boolean).join("\n"));
    }
    this.controller = null;
    byId("send").textContent = "Send";
  }

  resizeBox(box, text = null) {
    if (text !== null) box.value = text;
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
  }

  // Streams a reply into the two nodes, and returns a summary of its length and timing.
  async stream(messages, reasoning, answer) {
    const sent = performance.now();
    const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
    const response = await callGateway("v1/chat/completions", { method: "POST", body, signal: this.controller.signal });
    let [firstTokenAt, isContextFull] = [null, false];
    for await (const { error, choices, usage } of serverSentEvents(response)) {
      if (error) throw new Error(error.message);
      if (!choices.length) {
        const [first, all] = [firstTokenAt, performance.now()].map((time) => formatDuration((time - sent) / 1000));
        const times = `the first after ${first}, all after ${all}`;
        return `${formatCount(usage.completion_tokens)} tokens: ${times}.${isContextFull ? " The context is full." : ""}`;
      }
      const [{ delta, finish_reason }] = choices;
      if (delta.reasoning_content || delta.content || finish_reason) firstTokenAt ??= performance.now();
      if (delta.reasoning_content) this.append(reasoning, delta.reasoning_content);
      if (delta.content) this.append(answer, delta.content);
      isContextFull ||= finish_reason === "length";
    }
    throw new Error("The reply was cut off.");
  }

  // Appends content and scrolls to it, unless the user has scrolled away from the end.
  append(parent, ...content) {
    const turns = byId("turns");
    const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 8;
    parent.append(...content);
    if (following) turns.scrollTop = turns.scrollHeight;
  }
}
