// Turns the Markdown within a line into nodes. No image is loaded, and a link must be http or https.
// The patterns' lengths are bounded, so that a line of unmatched marks costs linear time.

import { element } from "./dom.js";

const MAX_DEPTH = 6;

/** A backslash disarms the mark after it, but stays: in TeX, paths and patterns it is content. */
const ESCAPE = /\\[!-/:-@[-`{-~]/;
const CODE = /(?<!`)(?<ticks>`{1,8})(?<code>[^`].{0,999}?)(?<!`)\k<ticks>(?!`)/;
/** TeX is shown as it was written. The rules for `$` tell it from prices. */
const TEX = anyOf(
  /\\\(.{1,999}?\\\)/,
  /\\\[.{1,999}?\\\]/,
  /\$\$.{1,999}?\$\$/,
  /\$(?: [^$\n]{1,999} |(?!\s)[^$\n]{1,999}(?<!\s))\$(?!\d)/,
);

/** What touches a mark tells emphasis from arithmetic, names and paths, as in `x**2`, `a_b_c` and `*.rs`. */
const EMPHASIS = sequence(
  /(?<![\w*)\]])(?<mark>\*\*|~~|(?<!\/)\*(?![*.])|_(?!_))(?![\s/])/,
  /(?<inner>(?:`[^`\n]{1,200}`|[^`\n]){1,500}?)/,
  // The second half of a `**` closes nothing.
  /(?!(?<=\*)\*(?!\*))/,
  /(?<![\s\\])\k<mark>(?![\w*(])/,
);
const EMPHASIS_TAGS = { "**": "strong", "~~": "del", "*": "em", _: "em" };

/** An address may hold brackets in pairs, as Wikipedia's do. */
const LINK = /\[(?<label>[^[\]\n]{1,500})\]\((?<url>https?:\/\/(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/;
const BARE_ADDRESS = /(?<address>https?:\/\/(?:[\w#-&+-;=?@~!]|\([\w%,.-]{0,200}\)){1,2000}(?<![.,:;!?]))/;

const SPAN = new RegExp(anyOf(TEX, ESCAPE, CODE, EMPHASIS, LINK, BARE_ADDRESS), "g");
const CELL_EDGE = new RegExp(anyOf(TEX, ESCAPE, CODE, /\|/), "g");
const ESCAPED_BAR = new RegExp(anyOf(TEX, /\\\|/), "g");

/** The nodes and strings for a text. */
export function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    const node = span(match.groups, depth);
    if (!node) continue;
    nodes.push(text.slice(end, match.index), node);
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

/** The node for a match, or null for one that stays text. */
function span({ code, mark, inner, label, url, address }, depth) {
  if (code) return element("code", [code]);
  if (mark) return element(EMPHASIS_TAGS[mark], inline(inner, depth + 1));
  // An address in a label would become a link within the link.
  if (url) return link(url, label.includes("://") ? [label] : inline(label, depth + 1));
  if (address) return link(address, [address]);
  return null;
}

function link(url, children) {
  return element("a", children, { href: url, title: url, target: "_blank", rel: "noopener noreferrer" });
}

/** The texts of the cells in a table's row. A bar that is escaped, or within code or TeX, is content. */
export function cells(line) {
  const texts = [];
  let start = 0;
  for (const match of line.matchAll(CELL_EDGE)) {
    if (match[0] !== "|") continue;
    texts.push(line.slice(start, match.index).trim());
    start = match.index + 1;
  }
  texts.push(line.slice(start).trim());

  if (texts[0] === "") texts.shift();
  if (texts.at(-1) === "") texts.pop();
  return texts.map((text) => text.replace(ESCAPED_BAR, (found) => (found === "\\|" ? "|" : found)));
}

function anyOf(...patterns) {
  return new RegExp(patterns.map((pattern) => pattern.source).join("|"));
}

function sequence(...patterns) {
  return new RegExp(patterns.map((pattern) => pattern.source).join(""));
}
