// The conversation as plain data, and the requests that fill it.
// A turn is a prompt, its pictures and its replies. Each model sees only the turns that it answered.
// A turn can also be a recording, whose replies are its transcripts.

import { stream } from "./api.js";

export const CONTINUATION_TOKENS = 256; // a base model seldom stops by itself
// Over HTTP/1 a browser holds back a seventh request in silence, and that wait would be timed.
const protocol = performance.getEntriesByType("navigation")[0]?.nextHopProtocol ?? "";
export const CONNECTIONS = /^h[23]/.test(protocol) ? Infinity : 6;
const SHORTEST_TIMED_SECONDS = 0.05;
const RECORDING_GONE = "The page no longer has this recording. Drop it again.";

export const isActive = (reply) => reply.state === "queued" || reply.state === "running";

export class Conversation {
  #queue = [];
  #running = new Map(); // from a reply to what aborts it
  #recordings = new WeakMap(); // from a turn to its file, which cannot be saved with it

  /** `onChange` gets a reply whenever it grows, and `onEnd` when it ends. */
  constructor(turns, onChange, onEnd) {
    Object.assign(this, { turns, onChange, onEnd });
    for (const reply of this.replies) if (isActive(reply)) reply.state = "stopped";
  }

  get replies() {
    return this.turns.flatMap((turn) => turn.replies);
  }

  get isBusy() {
    return this.replies.some(isActive);
  }

  ask(prompt, pictures, models, settings) {
    const replies = models.map(({ name, kind, pixels }) => {
      return { name, kind, missesPictures: pictures.length > 0 && !pixels };
    });
    this.turns.push({ prompt, pictures, replies });
    for (const reply of replies) this.generate(reply, settings);
  }

  transcribe(file, models) {
    const replies = models.map(({ name, kind }) => ({ name, kind }));
    this.turns.push({ prompt: file.name, isRecording: true, replies });
    this.#recordings.set(this.turns.at(-1), file);
    for (const reply of replies) this.generate(reply, {});
  }

  /** Starts a reply of the last turn, or starts it again. */
  generate(reply, settings) {
    const [path, body] = this.#request(reply, settings);
    // An earlier answer stays until a new one begins. `kept` is the state in which it ended.
    if (reply.content) reply.kept ??= reply.state;
    else clear(reply);
    Object.assign(reply, { state: "queued", tokens: 0, notice: null });
    Object.assign(reply, { error: null, finish: null, usage: null, wait: null, rate: null });
    const turnsSeen = this.#history(reply).length / 2;
    Object.assign(reply, { limit: body.max_tokens, turnsSeen, turnsBefore: this.turns.length - 1 });
    reply.hasSystem = body.messages?.[0].role === "system";
    this.#queue.push({ reply, path, body });
    this.#startQueued();
  }

  stop(replies = this.replies) {
    this.#queue = this.#queue.filter(({ reply }) => !replies.includes(reply));
    for (const reply of replies.filter(isActive)) {
      this.#running.get(reply)?.abort();
      this.#end(reply, "stopped");
    }
  }

  /** Removes the turns from this index on. */
  truncate(index) {
    this.stop();
    return this.turns.splice(index);
  }

  #history({ name, forgets }) {
    let messages = [];
    for (const turn of forgets ? [] : this.turns.slice(0, -1)) {
      const own = turn.replies.find((reply) => reply.name === name);
      if (own?.forgets) messages = [];
      if (!own?.content || (own.kept ?? own.state) === "failed") continue;
      const answer = {
        role: "assistant",
        content: own.content,
        reasoning_content: own.reasoning || null,
      };
      messages.push(question(turn, own), answer);
    }
    return messages;
  }

  #request(reply, { system, reasoning_effort, ...sampling }) {
    if (reply.kind === "speech") {
      const [form, file] = [new FormData(), this.#recordings.get(this.turns.at(-1))];
      form.append("model", reply.name);
      form.append("stream", "true");
      if (file) form.append("file", file);
      return ["v1/audio/transcriptions", form];
    }
    const { prompt } = this.turns.at(-1);
    const streaming = {
      stream: true,
      stream_options: { include_usage: true },
      return_token_ids: true,
    };
    const body = { model: reply.name, ...streaming, ...sampling };
    if (reply.kind === "text") {
      return ["v1/completions", { max_tokens: CONTINUATION_TOKENS, ...body, prompt }];
    }
    const opening = system ? [{ role: "system", content: system }] : [];
    const messages = [...opening, ...this.#history(reply), question(this.turns.at(-1), reply)];
    return ["v1/chat/completions", { ...body, messages, reasoning_effort }];
  }

  #startQueued() {
    while (this.#queue.length && this.#running.size < CONNECTIONS) this.#run(this.#queue.shift());
  }

  async #run({ reply, path, body }) {
    const controller = new AbortController();
    const time = stopwatch(reply);
    this.#running.set(reply, controller);
    reply.state = "running";
    reply.heardAt = Date.now();
    this.onChange(reply);
    try {
      if (body instanceof FormData && !body.has("file")) throw new Error(RECORDING_GONE);
      for await (const chunk of stream(path, body, controller.signal)) {
        if (controller.signal.aborted) return;
        const { choices: [choice] = [], usage, delta, notice } = chunk;
        const content = delta ?? choice?.delta?.content ?? choice?.text ?? "";
        const reasoning = choice?.delta?.reasoning_content ?? "";
        if (reply.kept && (content || reasoning)) clear(reply);
        reply.heardAt = Date.now();
        reply.content += content;
        reply.notice = notice;
        reply.reasoning += reasoning;
        reply.finish ??= choice?.finish_reason;
        reply.usage = usage;
        if (choice?.token_ids?.length) time(choice.token_ids.length);
        this.onChange(reply);
      }
      if (!controller.signal.aborted) this.#end(reply, "done");
    } catch ({ message, code }) {
      if (controller.signal.aborted) return;
      controller.abort();
      reply.error = { message, code };
      this.#end(reply, "failed");
    }
  }

  #end(reply, state) {
    reply.state = state;
    this.#running.delete(reply);
    this.#startQueued();
    this.onEnd(reply);
  }
}

const clear = (reply) => Object.assign(reply, { content: "", reasoning: "", kept: null });

function question({ prompt, pictures }, reply) {
  if (!pictures?.length || reply.missesPictures) return { role: "user", content: prompt };
  const content = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: prompt ? [...content, { type: "text", text: prompt }] : content };
}

/** Gives a function that counts tokens as they arrive, and keeps the reply's speed up to date. */
function stopwatch(reply) {
  const began = performance.now();
  let firstTokens;
  return (count) => {
    const seconds = (performance.now() - began) / 1000;
    reply.tokens += count;
    reply.wait ??= seconds;
    firstTokens ??= count;
    // A reply that came in one burst can only be timed as a whole.
    const since = seconds - reply.wait;
    reply.rate =
      since < SHORTEST_TIMED_SECONDS
        ? reply.tokens / seconds
        : (reply.tokens - firstTokens) / since;
  };
}
