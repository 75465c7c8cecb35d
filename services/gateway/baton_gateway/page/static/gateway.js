// Requests to the gateway. Paths are relative, so the page also works under a proxy's prefix.
"use strict";

class HttpError extends Error {
  constructor(status, message, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

const apiKey = {
  get: () => sessionStorage.getItem("baton-key"),
  set: (key) => sessionStorage.setItem("baton-key", key),
};

async function callGateway(path, options = { signal: AbortSignal.timeout(10_000) }) {
  // X-Baton-Page lets the gateway recognize its own page even if a proxy has changed `Host`.
  const headers = { "Content-Type": "application/json", "X-Baton-Page": "1" };
  // A header value is a byte string, and the gateway decodes it as UTF-8.
  if (apiKey.get()) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey.get()))}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("The gateway does not answer. Check that it is running.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw new HttpError(response.status, message, body?.error?.code);
}

async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => Promise.reject(new Error("The connection to the gateway was lost.")));
  let unfinished = "";
  for (let part = await read(); !part.done; part = await read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}
