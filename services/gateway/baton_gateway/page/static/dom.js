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

const formatCount = (value) => value.toLocaleString("en");
const formatRounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const formatDuration = (seconds) =>
  seconds < 1 ? `${formatRounded(Math.round(seconds * 1e4) / 10)} ms` : `${formatRounded(seconds)} s`;
