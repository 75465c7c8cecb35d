// One conversation, kept in this tab only.
"use strict";

class Chat {
  constructor() {
    this.messages = [];
    this.running = null; // aborts the reply that is streaming
    const [form, box] = [byId("composer"), byId("message")];
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.running) this.running.abort();
      else if (box.value.trim()) this.send(box);
    });
    box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.running) form.requestSubmit();
    });
    box.addEventListener("input", () => this.fit(box));
    byId("clear").addEventListener("click", () => {
      this.running?.abort();
      this.messages = [];
      byId("turns").replaceChildren();
    });
  }

  async send(box) {
    const [messages, question] = [this.messages, { role: "user", content: box.value }];
    const [reasoning, answer, note] = ["reasoning", "answer", "note quiet"].map((name) => html("div", { class: name }));
    const thoughts = html("details", { open: "" }, html("summary", {}, "Reasoning"), reasoning);
    const asked = html("div", { class: "user" }, question.content);
    this.fit(box, "");
    this.write(byId("turns"), asked, html("div", {}, thoughts, answer, note));
    byId("composer").scrollIntoView({ block: "nearest" });
    this.running = new AbortController();
    byId("send").textContent = "Stop";
    try {
      this.write(note, await this.stream([...messages, question], reasoning, answer));
    } catch (error) {
      const stopped = this.running.signal.aborted;
      note.classList.toggle("bad", !stopped);
      this.write(note, stopped ? "Stopped." : error.message);
    }
    if (answer.textContent) {
      messages.push(question, { role: "assistant", content: answer.textContent });
    } else if (asked.isConnected) {
      // Many templates insist that roles alternate, so a question without an answer goes back to the box.
      asked.remove();
      thoughts.remove();
      this.fit(box, [question.content, box.value].filter(Boolean).join("\n"));
    }
    this.running = null;
    byId("send").textContent = "Send";
  }

  fit(box, text = null) {
    if (text !== null) box.value = text;
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
  }

  // Returns a line about the reply.
  async stream(messages, reasoning, answer) {
    const sent = performance.now();
    const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: this.running.signal });
    let [first, full] = [null, false];
    for await (const { error, choices, usage } of serverSentEvents(response)) {
      if (error) throw new Error(error.message);
      if (!choices.length) {
        const times = `the first after ${duration((first - sent) / 1000)}, all after ${duration((performance.now() - sent) / 1000)}`;
        return `${count(usage.completion_tokens)} tokens: ${times}.${full ? " The context is full." : ""}`;
      }
      const [{ delta, finish_reason }] = choices;
      if (delta.reasoning_content || delta.content || finish_reason) first ??= performance.now();
      if (delta.reasoning_content) this.write(reasoning, delta.reasoning_content);
      if (delta.content) this.write(answer, delta.content);
      full ||= finish_reason === "length";
    }
    throw new Error("The reply was cut off.");
  }

  // Follows the end of the conversation, unless the reader has scrolled away from it.
  write(parent, ...content) {
    const turns = byId("turns");
    const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 8;
    parent.append(...content);
    if (following) turns.scrollTop = turns.scrollHeight;
  }
}
