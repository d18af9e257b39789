// Requests to the server. Every failure becomes an ApiError whose message a person can act on.

import { load, save } from "./storage.js";

const UNREACHABLE = "The server cannot be reached. Check that qiln serve is still running.";
const BROKEN =
  "The connection broke before the reply ended. Check that qiln serve is still running.";

export class ApiError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

let key = load("key");

export function setKey(text) {
  key = text;
  save("key", key);
}

async function request(path, options) {
  // The browser gives a form its type.
  const headers = options?.body instanceof FormData ? {} : { "Content-Type": "application/json" };
  // Authorization is left to a proxy's own login. A header holds bytes, and the key's are UTF-8.
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(() => {
    throw new ApiError(UNREACHABLE);
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  throw error?.message ? new ApiError(error.message, error.code) : notFromQiln(response);
}

function notFromQiln({ status }) {
  const advice = "Check that qiln serve is running, and any proxy in front of it.";
  return new ApiError(`Something other than Qiln answered, with status ${status}. ${advice}`);
}

export async function fetchModels() {
  const response = await request("page/models");
  const models = (await response.json().catch(() => null))?.models;
  if (!models) throw notFromQiln(response);
  return models;
}

/** Yields the chunks of a streamed completion, and throws unless the stream ends as it should. */
export async function* stream(path, body, signal) {
  if (!(body instanceof FormData)) body = JSON.stringify(body);
  const response = await request(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let complete = false;
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const lines = (unfinished + value).split(/\r?\n/);
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") {
        complete = true;
      } else if (line.startsWith("data: ")) {
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code);
        yield chunk;
      }
    }
  }
  if (!complete) throw new ApiError(BROKEN);
}
