// The Markdown that models write, as elements: code, lists, tables, quotes, headings and emphasis.
// Links, images and HTML stay as they were written, and so do underscores, as in __init__.

import { element } from "./dom.js";

const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})(.*)$/;
// "1969. That was the year" is no item, and "> 5" no quote.
const ITEM = /^(\s*)([-*+]|\d{1,3}[.)]) +(?=\S)/;
const QUOTE = /^ {0,3}>(?: (?!-?\d)|$)/;
const HEADING = /^(#{1,6}) +(\S.*)$/;
const RULE = /^(?:-{3,}|\*{3,})\s*$/;
const TABLE_RULE = /^:?-+:?$/;
// Stars within a word or between spaces, as in 2*3*4 and SELECT * FROM, are not emphasis.
const CODE = /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/u;
const EMPHASIS =
  /(?<![^\s("“])(?<stars>\*{1,3})(?<inner>[\p{L}\p{N}\p{Sc}`"“][^*\n]{0,500})(?<![\s(])\k<stars>(?![\p{L}\p{N}*])/u;
const INLINE = new RegExp(`${CODE.source}|${EMPHASIS.source}`, "gu");
const DEEPEST = 8; // a model in a loop can nest without end

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  const readers = depth < DEEPEST ? [fence, heading, rule, list, quote, table] : [];
  const made = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) made.push(element("p", {}, inline(paragraph.join("\n"))));
    paragraph = [];
  };
  for (let at = 0; at < lines.length;) {
    // A reader gives a block and the line after it, or nothing if no such block begins here.
    let found;
    for (const read of readers) found ??= read(lines, at, depth);
    if (found || !lines[at].trim()) endParagraph();
    else paragraph.push(lines[at]);
    if (found) made.push(found.block);
    at = found ? found.end : at + 1;
  }
  endParagraph();
  return made;
}

const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));

function endOfRun(lines, from, belongs) {
  let end = from;
  while (end < lines.length && belongs(lines[end])) end++;
  return end;
}

function fence(lines, at) {
  const [, indent, marks, language] = FENCE.exec(lines[at]) ?? [];
  if (!marks) return;
  const closing = new RegExp(`^\\s*${marks}+\\s*$`);
  const end = endOfRun(lines, at + 1, (line) => !closing.test(line));
  const code = lines.slice(at + 1, end).map((line) => dedent(line, indent.length));
  const button = { type: "button", className: "quiet copy-code", ariaLabel: "Copy the code" };
  const block = element("figure", { dir: "ltr" }, [
    element("figcaption", {}, [
      element("span", {}, [language]),
      element("button", button, ["Copy"]),
    ]),
    element("pre", {}, [element("code", {}, [code.join("\n")])]),
  ]);
  return { block, end: end + 1 };
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  // The page's own headings take the first three levels.
  if (marks)
    return { block: element(marks.length < 3 ? "h4" : "h5", {}, inline(text)), end: at + 1 };
}

function rule(lines, at) {
  if (RULE.test(lines[at])) return { block: element("hr"), end: at + 1 };
}

function list(lines, at, depth) {
  const isNumbered = (match) => /\d/.test(match[2]);
  const first = ITEM.exec(lines[at]);
  if (!first) return;
  const block = element(isNumbered(first) ? "ol" : "ul");
  for (let match = first; match && isNumbered(match) === isNumbered(first);) {
    const [marker, indent, number] = match;
    const end = endOfRun(
      lines,
      at + 1,
      (line) => !line.trim() || indentOf(line) > indent.length + 1,
    );
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, marker.length));
    // The model's own number is shown, even where it miscounts.
    const properties = isNumbered(match) ? { value: parseInt(number, 10) } : {};
    block.append(
      element("li", properties, blocks([lines[at].slice(marker.length), ...rest], depth + 1)),
    );
    at = end;
    match = ITEM.exec(lines[at] ?? "");
  }
  return { block, end: at };
}

function quote(lines, at, depth) {
  const end = endOfRun(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  if (end > at) return { block: element("blockquote", {}, blocks(inner, depth + 1)), end };
}

function cells(line) {
  const within = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return within.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function table(lines, at) {
  const isRow = (line) => line?.includes("|");
  if (!isRow(lines[at]) || !isRow(lines[at + 1])) return;
  if (!cells(lines[at + 1]).every((cell) => TABLE_RULE.test(cell))) return;
  const end = endOfRun(lines, at + 2, isRow);
  const row = (line, tag) =>
    element(
      "tr",
      {},
      cells(line).map((cell) => element(tag, {}, inline(cell))),
    );
  const rows = [row(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => row(line, "td"))];
  return {
    block: element("div", { className: "table", tabIndex: 0 }, [element("table", {}, rows)]),
    end,
  };
}

function inline(text) {
  const made = [];
  let from = 0;
  for (const match of text.matchAll(INLINE)) {
    const { code, stars, inner } = match.groups;
    const tag = code ? "code" : stars.length > 1 ? "strong" : "em";
    made.push(text.slice(from, match.index), element(tag, {}, code ? [code] : inline(inner)));
    from = match.index + match[0].length;
  }
  return [...made, text.slice(from)];
}
