// Every node is made here. Strings become text nodes, so nothing that a client or a model wrote is ever markup.
"use strict";

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Leaves equal content alone, so that text can be selected while the page refreshes.
function show(parent, nodes) {
  if (nodes.length !== parent.children.length) return parent.replaceChildren(...nodes);
  nodes.forEach((node, place) => node.isEqualNode(parent.children[place]) || parent.children[place].replaceWith(node));
}

const count = (value) => value.toLocaleString("en");
const rounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const duration = (seconds) => (seconds < 1 ? `${rounded(Math.round(seconds * 1e4) / 10)} ms` : `${rounded(seconds)} s`);
