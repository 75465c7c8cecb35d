// A block of code with a button that copies it.
"use strict";

const COPY_FEEDBACK_MILLISECONDS = 2000;

function codeBlock(language, code) {
  const button = html("button", { type: "button", class: "plain copy" }, "Copy");
  button.addEventListener("click", () => copyCode(button));
  const caption = html("div", { class: "code-caption" }, html("span", { class: "quiet" }, language), button);
  return html("div", { class: "code-block" }, caption, html("pre", { tabindex: 0 }, html("code", {}, code)));
}

async function copyCode(button) {
  // The code is read at the click, because a streaming block grows after its button is made.
  const code = button.closest(".code-block").querySelector("code");
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    isCopied = copyBySelection(code);
  }
  button.textContent = isCopied ? "Copied" : "Selected: copy it by hand";
  setTimeout(() => (button.textContent = "Copy"), COPY_FEEDBACK_MILLISECONDS);
}

// Browsers offer navigator.clipboard only on https and localhost. The older command also works on plain http.
function copyBySelection(node) {
  getSelection().selectAllChildren(node);
  const isCopied = document.execCommand("copy");
  if (isCopied) getSelection().removeAllRanges();
  return isCopied;
}
