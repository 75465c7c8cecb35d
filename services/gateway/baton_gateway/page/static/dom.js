// Builds all DOM nodes. Strings become text nodes, so text from a client or a model is never parsed as HTML.
"use strict";

const byId = (id) => document.getElementById(id);

function fillNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes, ...children) => fillNode(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fillNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Replaces only the children that changed, so that a text selection survives a refresh.
function updateChildren(parent, nodes) {
  if (nodes.length !== parent.children.length) return parent.replaceChildren(...nodes);
  nodes.forEach((node, place) => node.isEqualNode(parent.children[place]) || parent.children[place].replaceWith(node));
}

// Takes an array, because spreading a very long one into arguments overflows the stack.
function fragment(nodes) {
  const result = document.createDocumentFragment();
  for (const node of nodes) if (node) result.append(node);
  return result;
}

// Makes the children of `parent` equal to those of `wanted` with the fewest changes. While an answer grows, this
// preserves a text selection, a code block's scroll position, a button's label and whether a <details> is open.
function patchChildren(parent, wanted) {
  const [oldNodes, newNodes] = [[...parent.childNodes], [...wanted.childNodes]];
  newNodes.forEach((node, place) => {
    const old = oldNodes[place];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Text && node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else if (old.nodeName !== "DETAILS" && !old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (old.nodeName !== "BUTTON") patchChildren(old, node);
  });
  for (const old of oldNodes.slice(newNodes.length)) old.remove();
}

const formatCount = (value) => value.toLocaleString("en");
const formatRounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const formatDuration = (seconds) =>
  seconds < 1 ? `${formatRounded(Math.round(seconds * 1e4) / 10)} ms` : `${formatRounded(seconds)} s`;
