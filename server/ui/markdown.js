// Turns Markdown's blocks into nodes. Unfinished input, as it is in mid-stream, renders as far as it goes.
// Where a mark could be syntax or content, it is taken for content: a stray mark does less harm than a lost one.

import { copyButton } from "./clipboard.js";
import { element, patch } from "./dom.js";
import { cells, inline } from "./inline.js";

const MAX_DEPTH = 12;
const FENCE = /^(?<indent> *)(?<marks>`{3,}(?!.*`)|~{3,})(?<language>.*)$/;
const FORMULA = /^ *(\\\[(?!.*\\\])|\$\$(?!.*\$\$))/;
const FORMULA_END = /\\\]|\$\$/;
const HEADING = /^ {0,3}(?<marks>#{1,6}) +(?<title>.*)$/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}>( |$)/;
const ITEM = /^(?<indent> {0,3})(?:[-*+]|(?<number>\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;

/** Markdown that only ever grows at its end. Showing more of it costs as much as its last blocks, not the whole. */
export class GrowingMarkdown {
  node = element("div", [], { className: "text" });
  #shownLength = 0;
  #settledLength = 0;
  #settledBlocks = 0;

  show(text) {
    if (text.length === this.#shownLength) return;
    this.#shownLength = text.length;

    const lines = text.slice(this.#settledLength).split("\n");
    const found = blocks(lines.map((line) => line.replace(/\r$/, "")), 0);
    patch(this.node, found.map((block) => block.node), this.#settledBlocks);

    // The last block may yet turn out to belong to the one before, as "2" does once it is "2. ".
    if (found.length <= 2) return;
    for (const line of lines.slice(0, found.at(-2).firstLine)) this.#settledLength += line.length + 1;
    this.#settledBlocks += found.length - 2;
  }
}

/** Lines, and how far they have been read. */
class Reader {
  at = 0;

  constructor(lines) {
    this.lines = lines;
  }

  get done() {
    return this.at >= this.lines.length;
  }

  peek(ahead = 0) {
    return this.lines[this.at + ahead] ?? "";
  }

  take() {
    return this.lines[this.at++];
  }

  takeWhile(test) {
    const taken = [];
    while (!this.done && test(this.peek())) taken.push(this.take());
    return taken;
  }
}

function blocks(lines, depth) {
  const reader = new Reader(lines);
  const found = [];
  while (true) {
    reader.takeWhile(isBlank);
    if (reader.done) return found;
    const firstLine = reader.at;
    const read = blockAt(reader) ?? paragraph;
    found.push({ firstLine, node: read(reader, depth) });
  }
}

/** The function that reads the block which starts here, unless that is a paragraph. */
function blockAt(reader) {
  const line = reader.peek();
  if (FENCE.test(line)) return code;
  if (FORMULA.test(line)) return formula;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(reader.peek(1))) return table;
  return null;
}

function nested(lines, depth) {
  if (depth >= MAX_DEPTH) return [element("p", [lines.join("\n")])];
  return blocks(lines, depth + 1).map((block) => block.node);
}

function paragraph(reader) {
  const lines = [reader.take(), ...reader.takeWhile((line) => !isBlank(line) && !blockAt(reader))];
  return element("p", inline(lines.join("\n")));
}

function code(reader) {
  const opening = FENCE.exec(reader.take()).groups;
  const language = opening.language.trim();
  // Models put fences inside a sample of Markdown without making the outer one longer.
  const holdsFences = /^(markdown|md)$/i.test(language);
  const lines = [];
  let open = 1;
  while (!reader.done) {
    const line = reader.take();
    const fence = FENCE.exec(line)?.groups;
    if (fence?.marks.startsWith(opening.marks) && fence.indent.length < opening.indent.length + 4) {
      if (isBlank(fence.language)) open--;
      else if (holdsFences) open++;
    }
    if (open === 0) break;
    lines.push(dedent(line, opening.indent.length));
  }

  // The node that is built here may only serve to patch an earlier one, so the button looks its code up.
  const copy = copyButton("Copy code", (button) => button.closest("figure").querySelector("code").textContent);
  const caption = element("figcaption", [element("span", [language]), copy]);
  return element("figure", [caption, element("pre", [element("code", [lines.join("\n")])])]);
}

/** TeX on lines of its own, which is shown as it was written. */
function formula(reader) {
  const lines = [reader.take(), ...reader.takeWhile((line) => !isBlank(line) && !FORMULA_END.test(line))];
  if (FORMULA_END.test(reader.peek())) lines.push(reader.take());
  return element("p", [lines.join("\n")]);
}

function heading(reader) {
  const { marks, title } = HEADING.exec(reader.take()).groups;
  // The page's own title is the only h1.
  return element(`h${Math.min(marks.length + 1, 6)}`, inline(title));
}

function rule(reader) {
  reader.take();
  return element("hr");
}

function quote(reader, depth) {
  const lines = reader.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", nested(lines, depth));
}

function list(reader, depth) {
  const tagFor = (line) => (ITEM.exec(line).groups.number ? "ol" : "ul");
  const tag = tagFor(reader.peek());
  const items = [];
  while (blockAt(reader) === list && tagFor(reader.peek()) === tag) items.push(item(reader, depth));
  return element(tag, items);
}

function item(reader, depth) {
  const first = reader.take();
  const { 0: marker, groups } = ITEM.exec(first);
  const inside = " ".repeat(groups.indent.length + 2);
  const rest = reader.takeWhile((line) => isBlank(line) || line.startsWith(inside));
  const lines = [first.slice(marker.length), ...rest.map((line) => dedent(line, marker.length))];
  // Each item keeps the number that it was written with.
  return element("li", nested(lines, depth), groups.number ? { value: Number(groups.number) } : {});
}

function table(reader) {
  const row = (line, tag) => element("tr", cells(line).map((cell) => element(tag, inline(cell))));
  const head = row(reader.take(), "th");
  reader.take();
  const body = reader.takeWhile((line) => line.includes("|")).map((line) => row(line, "td"));
  return element("table", [head, ...body]);
}

function isBlank(line) {
  return line.trim() === "";
}

function dedent(line, spaces) {
  return line.slice(Math.min(spaces, line.search(/[^ ]|$/)));
}
