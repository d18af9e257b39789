// CommonMark with tables, as elements. They are built from markdown-it's tokens, never from HTML.
// Links, images and HTML stay as they were written.

import { element } from "./dom.js";
import MarkdownIt from "./markdown-it.min.js";

const parser = new MarkdownIt({ html: false });
parser.disable(["link", "image", "reference", "autolink", "entity"]);

// Models write __init__ and 2*3*4 outside code too, and emphasis would show them as init and 234.
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const around = (this.src[start - 1] ?? " ") + (this.src[start + run.length] ?? " ");
    const isText = this.src[start] === "_" || /[\w)\]][\w([]/.test(around);
    return isText ? { ...run, can_open: false, can_close: false } : run;
  }
};

// A bar ends a table's cell even within code, so there it is parsed as this noncharacter.
const BAR = "\ufdd0";
const CODE = /(?<!`)(`{1,3})(?!`).{1,500}?(?<!`)\1(?!`)/g;
const BARE_BAR = /(?<!\\)\|/g;
const withBars = (text) => text.replaceAll(BAR, "|");

// The page's own headings take the first three levels.
const HEADINGS = { h1: "h4", h2: "h4", h3: "h5", h4: "h5", h5: "h5", h6: "h5" };

export function markdown(text) {
  const source = text.replace(CODE, (code) => code.replace(BARE_BAR, BAR));
  return build(parser.parse(source, {}), source.split(/\r\n?|\n/));
}

function build(tokens, lines) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting > 0) {
      open.push({ token, children: [] });
    } else {
      const made = token.nesting < 0 ? [container(open.pop(), lines)] : leaves(token);
      for (const node of made) open.at(-1).children.push(node);
    }
  }
  return open[0].children;
}

function container({ token: { tag, info, map }, children }, lines) {
  // The model's own number is shown, even where it miscounts.
  if (tag === "li" && info) return element(tag, { value: Number(info) }, children);
  if (tag === "tr") {
    // The parser drops the cells that have no heading.
    const cells = lines[map[0]].trimEnd().replace(/^[\s>]*\|?|\|$/g, "").split(BARE_BAR);
    for (const cell of cells.slice(children.length))
      children.push(element("td", {}, build(parser.parseInline(cell.trim(), {}))));
  }
  const made = element(HEADINGS[tag] ?? tag, {}, children);
  return tag === "table" ? element("div", { className: "table", tabIndex: 0 }, [made]) : made;
}

function leaves({ type, content, info, children }) {
  if (type === "inline") return build(children);
  if (type === "hr") return [element("hr")];
  if (type === "softbreak" || type === "hardbreak") return ["\n"];
  const text = withBars(content);
  if (type === "code_inline") return [element("code", {}, [text])];
  if (type === "fence" || type === "code_block") return [listing(text, withBars(info))];
  return [text];
}

function listing(code, language) {
  const button = { type: "button", className: "quiet copy-code", ariaLabel: "Copy the code" };
  return element("figure", { dir: "ltr" }, [
    element("figcaption", {}, [element("span", {}, [language]), element("button", button, ["Copy"])]),
    element("pre", {}, [element("code", {}, [code.replace(/\n$/, "")])]),
  ]);
}
