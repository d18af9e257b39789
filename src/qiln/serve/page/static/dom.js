// Building and updating elements. A string only ever becomes a text node.

export const $ = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

export const fromTemplate = (id) => $(`template#${id}`).content.firstElementChild.cloneNode(true);

/** Changes only what differs, so that a selection or the focus survives while a reply grows. */
export function patch(parent, children) {
  children.forEach((child, index) => {
    const wanted = typeof child === "string" ? new Text(child) : child;
    const old = parent.childNodes[index];
    if (!old) {
      parent.append(wanted);
    } else if (old instanceof Text && wanted instanceof Text && wanted.data.startsWith(old.data)) {
      old.appendData(wanted.data.slice(old.length));
    } else if (!old.cloneNode().isEqualNode(wanted.cloneNode())) {
      old.replaceWith(wanted);
    } else if (!old.isEqualNode(wanted)) {
      patch(old, [...wanted.childNodes]);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** Tells a screen reader. */
export function announce(text) {
  const status = $("#status");
  status.append(element("span", {}, [`${text} `]));
  if (status.childNodes.length > 10) status.firstChild.remove();
}

export async function copy(text, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain HTTP, only localhost has navigator.clipboard.
    const holder = element("textarea", { className: "unseen", value: text });
    document.body.append(holder);
    holder.select();
    copied = document.execCommand("copy");
    holder.remove();
    button.focus();
  }
  button.textContent = copied ? "Copied" : "The browser refused";
  announce(`${button.textContent}.`);
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
