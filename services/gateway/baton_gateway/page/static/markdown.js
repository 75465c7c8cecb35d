// Renders Markdown blocks as DOM nodes. Any prefix of a text is valid, so it also renders a streaming answer.
"use strict";

// Text beyond these limits is shown as it is, which bounds the number of nodes and their depth.
const MAX_FORMATTED_CHARACTERS = 100_000;
const MAX_BLOCK_DEPTH = 8;

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)$/s;
const HEADING = /^ {0,3}(#{1,6})[ \t](.*)$/s;
const QUOTE = /^ {0,3}> ?/;
const LIST_ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|\t|$)/;

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
const startsBlock = (line) => isRule(line) || [FENCE, HEADING, QUOTE, LIST_ITEM].some((start) => start.test(line));

function tableCells(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

class BlockReader {
  // Only a code fence may run past the line `end`.
  constructor(lines, depth, end = lines.length) {
    Object.assign(this, { lines, depth, end, position: 0 });
  }

  get line() {
    return this.lines[this.position];
  }

  readAll() {
    const blocks = [];
    while (this.position < this.end) {
      if (isBlank(this.line)) this.position++;
      else blocks.push(this.readBlock());
    }
    const unformatted = this.lines.slice(this.position).join("\n");
    if (unformatted) blocks.push(html("p", {}, unformatted));
    return fragment(blocks);
  }

  readBlock() {
    if (FENCE.test(this.line)) return this.readCode();
    if (HEADING.test(this.line)) return this.readHeading();
    if (isRule(this.line)) return this.readRule();
    if (QUOTE.test(this.line)) return this.readQuote();
    if (LIST_ITEM.test(this.line)) return this.readList();
    return this.isAtTable() ? this.readTable() : this.readParagraph();
  }

  take() {
    return this.lines[this.position++];
  }

  takeWhile(belongs, end = this.end) {
    const start = this.position;
    while (this.position < end && belongs(this.line)) this.position++;
    return this.lines.slice(start, this.position);
  }

  nested(lines) {
    return new BlockReader(lines, this.depth + 1, this.depth < MAX_BLOCK_DEPTH ? lines.length : 0).readAll();
  }

  readCode() {
    const [, indent, fence, language] = FENCE.exec(this.take());
    const closes = (line) =>
      indentOf(line) < indent.length + 4 && line.trim().startsWith(fence) && isBlank(line.replaceAll(fence[0], ""));
    const lines = this.takeWhile((line) => !closes(line), this.lines.length);
    const isClosed = this.take() !== undefined;
    // The last line of an unclosed block may be the part of the closing fence that has arrived so far.
    if (!isClosed && lines.length && fence.startsWith(lines.at(-1).trim())) lines.pop();
    return codeBlock(language.trim(), lines.map((line) => dedent(line, indent.length)).join("\n"));
  }

  // The page's own headings are h1 and h2, so those of an answer start at h3.
  readHeading() {
    const [, hashes, text] = HEADING.exec(this.take());
    return html(`h${Math.min(6, hashes.length + 2)}`, {}, renderInline(text.trim()));
  }

  readRule() {
    this.take();
    return html("hr", {});
  }

  readQuote() {
    const lines = this.takeWhile((line) => QUOTE.test(line));
    return html("blockquote", {}, this.nested(lines.map((line) => line.replace(QUOTE, ""))));
  }

  readList() {
    const start = LIST_ITEM.exec(this.line)[2];
    const list = start ? html("ol", { start }) : html("ul", {});
    while (this.position < this.end && !isRule(this.line)) {
      const [marker, indent, number] = LIST_ITEM.exec(this.line) ?? [];
      if (!marker || Boolean(number) !== Boolean(start)) break;
      const first = this.take().slice(marker.length);
      // Models often indent by two spaces under "1. ", which is less than CommonMark asks for.
      const rest = this.takeWhile((line) => isBlank(line) || indentOf(line) >= indent.length + 2);
      const width = Math.min(marker.length, indentOf(rest.find((line) => !isBlank(line)) ?? ""));
      list.append(html("li", {}, this.nested([first, ...rest.map((line) => dedent(line, width))])));
    }
    return list;
  }

  isAtTable() {
    const next = this.position + 1 < this.end ? this.lines[this.position + 1] : "";
    return this.line.includes("|") && next.includes("|") && tableCells(next).every((cell) => /^:?-+:?$/.test(cell));
  }

  readTable() {
    const header = this.take();
    const alignments = tableCells(this.take()).map((cell) =>
      cell.endsWith(":") ? { class: cell.startsWith(":") ? "centered" : "number" } : {},
    );
    const row = (tag, line) => {
      const cells = tableCells(line).map((cell, column) => html(tag, alignments[column] ?? {}, renderInline(cell)));
      return html("tr", {}, fragment(cells));
    };
    const body = this.takeWhile((line) => line.includes("|")).map((line) => row("td", line));
    const table = html("table", {}, html("thead", {}, row("th", header)), html("tbody", {}, fragment(body)));
    return html("div", { class: "scroll" }, table);
  }

  readParagraph() {
    const lines = [this.take(), ...this.takeWhile((line) => !isBlank(line) && !startsBlock(line) && !this.isAtTable())];
    return html("p", {}, renderInline(lines.join("\n")));
  }
}

function renderMarkdown(text) {
  const lines = text.split(/\r?\n/);
  let length = 0;
  const end = lines.findIndex((line) => (length += line.length + 1) > MAX_FORMATTED_CHARACTERS);
  return new BlockReader(lines, 0, end < 0 ? lines.length : end).readAll();
}
