// Choosing which models and adapters a message goes to.

import { $, element, patch } from "./dom.js";

const CHOSEN_AT_FIRST = 3;
const LIMITATIONS = {
  text: "has no chat template, so it continues your text instead of answering it.",
  pooled: "gives vectors or scores, not text. Use /v1/embeddings, /v1/rerank or /classify.",
  speech: "turns speech into text. Drop a recording on this page, or press Add recording.",
  tokens: "has no tokenizer, so it cannot read text. Send token ids to /v1/completions.",
};
const STATES = { loaded: "loaded", loading: "loading" };
const writes = ({ kind }) => kind === "chat" || kind === "text";
const hears = ({ kind }) => kind === "speech";

export class Picker {
  #models = [];

  /** `names` are the chosen ones, or nothing if no choice has been made yet. */
  constructor(names) {
    this.names = names;
  }

  get isEmpty() {
    return !this.#models.length;
  }

  /** Whether the server loads and unloads them. */
  get changes() {
    return this.#models.some(({ state }) => state !== "stays");
  }

  get usable() {
    return this.#models.filter(writes);
  }

  get chosen() {
    return this.usable.filter(({ name }) => this.names.includes(name));
  }

  /** The ticked models that a recording goes to. */
  get listeners() {
    return this.#models.filter((model) => hears(model) && this.names.includes(model.name));
  }

  get canHear() {
    return this.#models.some(hears);
  }

  show(models) {
    if (JSON.stringify(models) === JSON.stringify(this.#models)) return; // keeps the focus
    this.#models = models;
    if (!this.names || !this.chosen.length) {
      // One message should not load several models that nobody has chosen.
      const ready = this.usable.filter(({ state }) => state !== "unloaded");
      const first = ready.length ? ready.slice(0, CHOSEN_AT_FIRST) : this.usable.slice(0, 1);
      this.names = first.map(({ name }) => name);
    }
    if (this.canHear && !this.listeners.length) this.names.push(models.find(hears).name);
    $("#models").replaceChildren(...models.map((model) => this.#chip(model)));
    $("#introduction").textContent = introduction(this.usable.length, this.canHear);
    const limited = models.filter(({ kind }) => kind in LIMITATIONS);
    const line = ({ name, kind }) => [element("strong", {}, [name]), ` ${LIMITATIONS[kind]}`];
    patch(
      $("#limitations"),
      limited.map((model) => element("li", {}, line(model))),
    );
  }

  #chip(model) {
    const { name, parent, kind } = model;
    const box = element("input", { type: "checkbox", disabled: !writes(model) && !hears(model) });
    box.checked = !box.disabled && this.names.includes(name);
    box.onchange = () => {
      this.names = this.names.filter((other) => other !== name).concat(box.checked ? [name] : []);
    };
    const tag = box.disabled ? "cannot chat" : parent ? "adapter" : kind === "text" ? "base" : "";
    const words = [tag, model.pixels && "sees", hears(model) && "hears", STATES[model.state]];
    const tags = words.filter(Boolean).join(", ");
    const title = `${name} ${LIMITATIONS[kind] ?? (parent ? `is an adapter for ${parent}.` : "")}`;
    const parts = [
      box,
      element("span", {}, [name]),
      ...(tags ? [" ", element("small", {}, [tags])] : []),
    ];
    return element("label", { className: "chip", title }, parts);
  }
}

function introduction(count, canHear) {
  if (count > 1)
    return "Tick the models and adapters to compare. Each answers your message, and keeps its own conversation.";
  if (count)
    return "Write a message to try this model. To compare, start qiln serve with more models, or with --adapter NAME=PATH.";
  if (canHear) return "Drop a recording here to read what is said in it.";
  return "No model here can write text. To chat, add an instruct model with qiln pull, or name one to qiln serve.";
}
