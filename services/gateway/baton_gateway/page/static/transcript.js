// Shows the turns of a chat, and keeps the end in view unless the user has scrolled away from it.
"use strict";

const MIN_REDRAW_MILLISECONDS = 30;
// Waiting this many times as long as a redraw took keeps the page responsive during a very long answer.
const REDRAW_PAUSE_FACTOR = 4;

const thumbnail = (url) => html("img", { src: url, alt: "An attached image" });

function turnNodes({ question, images = [], reasoning, answer, note, isFailed }, isStreaming) {
  const reasoningNode = html("div", { class: "reasoning" }, fragment([reasoning]));
  const thoughts = html("details", { open: "" }, html("summary", {}, "Reasoning"), reasoningNode);
  const asked = [...images.map(thumbnail), question];
  return fragment([
    // A question that got nothing is back in the message box, so only its note remains here.
    html("div", { class: "user" }, fragment(isStreaming || reasoning || answer ? asked : [])),
    thoughts,
    html("div", { class: "answer" }, renderMarkdown(answer)),
    html("div", { class: `note ${isFailed ? "bad" : "quiet"}` }, note),
  ]);
}

class Transcript {
  constructor(log) {
    Object.assign(this, { log, isFollowing: true, lastScrollTop: 0, redrawTimer: null, nextRedrawAt: 0 });
    log.addEventListener("scroll", () => {
      if (log.scrollHeight - log.scrollTop - log.clientHeight < 8) this.isFollowing = true;
      else if (log.scrollTop < this.lastScrollTop) this.isFollowing = false;
      this.lastScrollTop = log.scrollTop;
    });
    new ResizeObserver(() => this.follow()).observe(log);
  }

  add(turn, isStreaming) {
    this.log.append(html("div", { class: "turn" }, turnNodes(turn, isStreaming)));
  }

  clear() {
    this.cancelRedraw();
    this.log.replaceChildren();
  }

  redrawLast(turn, isStreaming) {
    const started = performance.now();
    this.cancelRedraw();
    patchChildren(this.log.lastChild, turnNodes(turn, isStreaming));
    this.follow();
    const now = performance.now();
    this.nextRedrawAt = now + Math.max(MIN_REDRAW_MILLISECONDS, REDRAW_PAUSE_FACTOR * (now - started));
  }

  scheduleRedraw(turn) {
    this.redrawTimer ??= setTimeout(() => this.redrawLast(turn, true), this.nextRedrawAt - performance.now());
  }

  cancelRedraw() {
    clearTimeout(this.redrawTimer);
    this.redrawTimer = null;
  }

  follow() {
    if (!this.isFollowing) return;
    this.log.scrollTop = this.log.scrollHeight;
    this.lastScrollTop = this.log.scrollTop;
  }

  showEnd() {
    this.isFollowing = true;
    this.follow();
    this.log.parentNode.scrollIntoView({ block: "nearest" });
  }
}
