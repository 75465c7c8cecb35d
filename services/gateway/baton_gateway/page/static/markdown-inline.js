// Renders the Markdown within a paragraph in one pass: code spans, emphasis and links. HTML stays text.
"use strict";

const MAX_OPEN_EMPHASIS = 16;
// Each repetition either consumes what it scans or has a bound, so no text makes the search quadratic.
const INLINE_TOKEN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|[\]()#>!.+-])/,
    /(?<backticks>`+)/,
    /(?<marker>\*+|_+|~+)/,
    /!?\[(?<label>[^[\]\n]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    /(?<address>https?:\/\/(?:[^\s<>()"`*]|\([^\s()]{0,200}\)){0,2000}(?:[\w/=#-]|\([^\s()]{0,200}\)))/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

// Returns a link that shows its whole address, or null if the target is not a plain http(s) address.
function webLink(target) {
  let url;
  try {
    url = new URL(target);
  } catch {
    return null;
  }
  // A user name would let https://bank.example@other.example pass for the first host.
  if (!["http:", "https:"].includes(url.protocol) || url.username || url.password) return null;
  return html("a", { href: url.href, target: "_blank", rel: "noopener noreferrer" }, url.href);
}

// Maps the start of each run of backticks to the start of the next run of the same length.
function closingBackticks(text) {
  const [closing, latestByLength] = [new Map(), new Map()];
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    if (latestByLength.has(run.length)) closing.set(latestByLength.get(run.length), index);
    latestByLength.set(run.length, index);
  }
  return closing;
}

// Collects the nodes of a paragraph. An emphasis marker stays text until its partner arrives.
class InlineNodes {
  constructor() {
    this.nodes = [];
    this.openers = [];
  }

  add(...nodes) {
    this.nodes.push(...nodes);
  }

  // A marker within a word is text, so that snake_case and 2*3*4 keep their characters.
  addMarker(marker, before = " ", after = " ") {
    const symbol = marker[0];
    if (symbol === "~" ? marker.length !== 2 : marker.length > 3) return this.add(marker);
    const word = symbol === "_" ? /[\p{L}\p{N}]/u : /[A-Za-z0-9]/;
    const canClose = /\S/.test(before) && !word.test(after);
    const canOpen = /\S/.test(after) && !word.test(before);
    const length = canClose ? this.close(symbol, marker.length) : marker.length;
    if (length && canOpen) this.openers.push({ symbol, length, index: this.nodes.length });
    if (this.openers.length > MAX_OPEN_EMPHASIS) this.openers.shift();
    this.add(symbol.repeat(length));
  }

  // Wraps the nodes that follow matching openers, and returns how many characters of the marker are left.
  close(symbol, length) {
    while (length) {
      const place = this.openers.findLastIndex((opener) => opener.symbol === symbol);
      if (place < 0) break;
      const opener = this.openers[place];
      const used = Math.min(2, opener.length, length);
      const tag = symbol === "~" ? "del" : used === 2 ? "strong" : "em";
      this.add(html(tag, {}, fragment(this.nodes.splice(opener.index + 1))));
      opener.length -= used;
      length -= used;
      this.nodes[opener.index] = symbol.repeat(opener.length);
      this.openers.length = opener.length ? place + 1 : place;
    }
    return length;
  }
}

function renderInline(text) {
  const [output, closing] = [new InlineNodes(), closingBackticks(text)];
  let position = 0;
  for (;;) {
    INLINE_TOKEN.lastIndex = position;
    const match = INLINE_TOKEN.exec(text);
    if (!match) break;
    const { escaped, backticks, marker, label, target, address } = match.groups;
    output.add(text.slice(position, match.index));
    position = match.index + match[0].length;
    const link = (target ?? address) && webLink(target ?? address);
    if (marker) {
      output.addMarker(marker, text[match.index - 1], text[position]);
    } else if (backticks && closing.has(match.index)) {
      const end = closing.get(match.index);
      output.add(html("code", {}, text.slice(position, end)));
      position = end + backticks.length;
    } else if (link && label && label !== target) {
      // The label is not part of the link, so a reader clicks only on the address itself.
      output.add(renderInline(label), " (", link, ")");
    } else {
      output.add(link || escaped || match[0]);
    }
  }
  output.add(text.slice(position));
  return fragment(output.nodes);
}
