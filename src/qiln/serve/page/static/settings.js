// The panel of settings. Its fields have the names of the request's.

import { $ } from "./dom.js";

const form = $("#settings");
const toggle = $("#toggle-settings");
const fields = [...form.elements].filter((field) => field.name);

function showPanel(open) {
  form.hidden = !open;
  toggle.ariaExpanded = open;
}

export function setUpSettings(typed = {}) {
  for (const field of fields) field.value = typed[field.name] ?? field.value;
  toggle.onclick = () => showPanel(form.hidden);
  form.onsubmit = (event) => event.preventDefault();
  form.onkeydown = (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation(); // or it would stop the replies too
    showPanel(false);
    toggle.focus();
  };
}

export const typedSettings = () => Object.fromEntries(new FormData(form));

/** The fields that are filled in. If one is invalid, it points that out and gives null. */
export function readSettings() {
  if (!form.checkValidity()) {
    showPanel(true);
    form.reportValidity();
    return null;
  }
  const filled = fields.filter((field) => field.value.trim());
  const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  return Object.fromEntries(filled.map((field) => [field.name, valueOf(field)]));
}
