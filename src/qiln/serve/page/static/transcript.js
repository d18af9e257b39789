// Shows the turns, and keeps the newest text in view until the reader scrolls away.

import { CONNECTIONS, isActive } from "./conversation.js";
import { $, copy, element, fromTemplate, patch } from "./dom.js";
import { markdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";

const REDRAW_MS = 60; // the browser may share its cores with the model
const NEAR_END_PIXELS = 8;
const LONG_SILENCE_SECONDS = 10;
const NO_ANSWER = "The model gave no answer.";

export class Transcript {
  #nodes = new WeakMap(); // of turns and replies
  #changed = new Set();
  #follows = true;
  #top = 0;
  #heights = new ResizeObserver((entries) => {
    for (const { target } of entries) target.style.setProperty("--height", `${target.offsetHeight}px`);
  });

  /** `actions` has edit(), stop(reply), retry(reply) and forget(reply). */
  constructor(actions) {
    this.actions = actions;
    this.scroller = $("#scroller");
    this.scroller.addEventListener("scroll", () => this.#noticeScroll());
    new ResizeObserver(() => this.#keepUp()).observe(this.scroller);
    $("#latest").onclick = () => {
      this.follow();
      this.scroller.focus();
    };
  }

  /** For when turns have come or gone. */
  show(turns) {
    const list = $("#turns");
    while (list.children.length > turns.length) list.lastChild.remove();
    for (const turn of turns.slice(list.children.length)) list.append(this.#newTurn(turn));
    $("#welcome").hidden = turns.length > 0;
    this.follow();
  }

  /** Redraws a reply: soon while it grows, and otherwise at once. */
  update(reply) {
    if (reply.state === "running" && reply.tokens) {
      if (!this.#changed.size) setTimeout(() => this.#redraw(), REDRAW_MS);
      this.#changed.add(reply);
    } else {
      this.#changed.add(reply);
      this.#redraw();
    }
  }

  follow() {
    this.#follows = true;
    this.#keepUp();
  }

  #redraw() {
    this.#noticeScroll(); // its event may still be on the way
    for (const reply of this.#changed)
      if (this.#nodes.has(reply)) draw(reply, this.#nodes.get(reply));
    this.#changed.clear();
    this.#keepUp();
  }

  #isAtEnd() {
    const { scrollTop, scrollHeight, clientHeight } = this.scroller;
    return scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS;
  }

  #noticeScroll() {
    const top = this.scroller.scrollTop;
    if (this.#isAtEnd()) this.#follows = true;
    else if (top < this.#top) this.#follows = false;
    this.#top = top;
    $("#latest").hidden = this.#follows;
  }

  #keepUp() {
    if (this.#follows) this.scroller.scrollTop = this.scroller.scrollHeight;
    this.#noticeScroll();
  }

  #newTurn(turn) {
    const node = fromTemplate("turn");
    $(".prompt p", node).textContent = turn.prompt;
    $(".pictures", node).append(...(turn.pictures ?? []).map(thumbnail));
    for (const image of node.querySelectorAll("img")) image.onload = () => this.#keepUp();
    $(".edit", node).onclick = () => this.actions.edit();
    if (turn.isRecording) $(".edit", node).remove();
    $(".replies", node).append(...turn.replies.map((reply) => this.#newReply(reply)));
    return node;
  }

  #newReply(reply) {
    const node = fromTemplate("reply");
    node.ariaLabel = $("h3", node).textContent = $("h3", node).title = reply.name;
    $(".copy", node).ariaLabel = `Copy the reply of ${reply.name}`;
    $(".copy", node).onclick = ({ target }) => copy(reply.content, target);
    for (const action of ["stop", "retry"]) {
      const button = $(`.${action}`, node);
      button.ariaLabel = `${button.textContent} ${reply.name}`;
      button.onclick = () => this.actions[action](reply);
    }
    $(".forget", node).onclick = () => this.actions.forget(reply);
    $(".answer", node).onclick = ({ target }) => {
      if (target.matches(".copy-code"))
        copy($("code", target.closest("figure")).textContent, target);
    };
    // Whoever unfolds the reasoning wants to read it from its start.
    $("summary", node).addEventListener("click", () => (this.#follows = false));
    this.#nodes.set(reply, node);
    this.#heights.observe(node);
    draw(reply, node);
    return node;
  }
}

function draw(reply, node) {
  const { content, reasoning, error } = reply;
  const active = isActive(reply);
  node.dataset.state = reply.state;
  node.ariaBusy = active;
  $(".copy", node).hidden = !content;

  $("details", node).hidden = !reasoning;
  patch($("summary", node), [active && !content ? "Reasoning…" : "Reasoning"]);
  patch($("details p", node), [reasoning.trim()]);
  patch(
    $(".answer", node),
    reply.kind === "chat" ? markdown(content) : [element("p", {}, [content])],
  );

  const note = notes(reply).filter(Boolean).join(" ");
  $(".note", node).hidden = !note;
  patch($(".note", node), [note]);
  $(".error", node).hidden = !error;
  patch($(".error p", node), [error ? explain(reply) : ""]);
  $(".forget", node).hidden = !canForget(reply);
  patch(
    $(".figures", node),
    figures(reply).map((text) => element("li", {}, [text])),
  );
}

function notes(reply) {
  const { state, kind, content, tokens, finish, usage, limit, turnsSeen, turnsBefore } = reply;
  const hears = kind === "speech";
  const cause =
    usage?.completion_tokens >= limit
      ? `at ${limit} tokens; raise Max tokens in Settings`
      : "by the end of the context";
  const silence = Math.floor((Date.now() - reply.heardAt) / 1000);
  return [
    reply.kept && "This is the earlier answer.",
    state === "queued" && `Waiting its turn: a browser streams ${CONNECTIONS} replies at a time.`,
    state === "running" && !tokens && (hears ? "Listening…" : "Waiting for the first token…"),
    state === "running" &&
      silence >= LONG_SILENCE_SECONDS &&
      `The server has sent nothing for ${silence} s. It may be loading the model, busy or stuck.`,
    state === "stopped" && "Stopped.",
    state === "done" && finish === "length" && `Cut off ${cause}.`,
    state === "done" && (reply.kept || !content.trim()) && (hears ? "No speech was heard." : NO_ANSWER),
    reply.notice && `Note: ${reply.notice}.`,
    reply.missesPictures && "It cannot see pictures, and got only your text.",
    kind === "text" && "With no chat template, it continues your message and sees nothing else.",
    kind === "chat" &&
      turnsSeen < turnsBefore &&
      `It sees ${turnsSeen || "none"} of your earlier messages.`,
  ];
}

const isTooLong = (reply) => reply.error?.code === "context_length_exceeded";
const canForget = (reply) => isTooLong(reply) && reply.kind === "chat" && reply.turnsSeen > 0;

export function explain(reply) {
  const { message, code } = reply.error;
  if (code === "invalid_api_key") return "The server did not accept the key. Enter it, then retry.";
  if (code === "model_not_found") return "The server no longer has this model. Choose another.";
  if (!isTooLong(reply)) return message;
  const [subject, advice] = canForget(reply)
    ? ["conversation", "Every earlier message and answer counts. Retry without them, or start a new chat."]
    : reply.hasSystem
      ? ["message, with the system prompt,", "Shorten one of them."]
      : ["message", "Edit it to make it shorter."];
  return `The ${subject} is too long for this model. ${advice} The server said: ${message}.`;
}

function figures({ usage, tokens, rate, wait }) {
  const count = usage?.completion_tokens ?? tokens;
  return [
    rate && `${rate.toFixed(1)} tokens/s`,
    (usage || tokens) && `${count} ${count === 1 ? "token" : "tokens"}`,
    wait && `first in ${wait.toFixed(2)} s`,
    usage &&
      `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
  ].filter(Boolean);
}
