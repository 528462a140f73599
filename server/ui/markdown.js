// Turns Markdown into DOM nodes. A model's text only ever becomes text nodes: no HTML is parsed, no image is loaded,
// and a link must be http or https. Unfinished input, as it is in mid-stream, renders as far as it goes.

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^[ :]*[-|][-|: ]*$/;

// Lengths are bounded, so that a line of unmatched marks costs linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.{0,999}?[^\s*_])??)\k<mark>(?![\w*])/,
    /!?\[(?<label>[^\]\n]{1,500})\]\((?<url>https?:\/\/[^\s)]{1,2000})\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/** An element with these children, of which strings become text. */
export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

/** The nodes for a Markdown text. */
export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", [lines.join("\n")])];
  const nodes = [];
  let at = 0;
  const takeWhile = (test) => {
    const start = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(start, at);
  };
  const atTable = () => lines[at].includes("|") && lines[at + 1]?.includes("|") && TABLE_RULE.test(lines[at + 1]);

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      const code = takeWhile((next) => !next.trim().startsWith(match[2]));
      at++;
      nodes.push(element("pre", [element("code", [code.map((next) => dedent(next, match[1].length)).join("\n")])]));
    } else if ((match = HEADING.exec(line))) {
      at++;
      nodes.push(element(`h${Math.min(match[1].length + 1, 6)}`, inline(match[2])));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(element("hr"));
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
      nodes.push(element("blockquote", blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      const start = parseInt(match[2], 10);
      const list = Number.isNaN(start) ? element("ul") : element("ol", [], { start });
      while ((match = ITEM.exec(lines[at] ?? "")) && /\d/.test(match[2]) === !Number.isNaN(start)) {
        const [first, inside] = [lines[at++].slice(match[0].length), " ".repeat(match[1].length + 2)];
        const rest = takeWhile((next) => !next.trim() || next.startsWith(inside));
        list.append(element("li", blocks([first, ...rest.map((next) => dedent(next, match[0].length))], depth + 1)));
      }
      nodes.push(list);
    } else if (atTable()) {
      at += 2;
      nodes.push(element("table", [row(line, "th"), ...takeWhile((next) => next.includes("|")).map((next) => row(next, "td"))]));
    } else {
      at++;
      const opensBlock = (next) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(next)) || atTable();
      nodes.push(element("p", inline([line, ...takeWhile((next) => next.trim() && !opensBlock(next))].join("\n"))));
    }
  }
  return nodes;
}

function dedent(line, spaces) {
  return line.slice(Math.min(spaces, line.length - line.trimStart().length));
}

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", cells.map((cell) => element(tag, inline(cell.trim()))));
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, url } = match.groups;
    const tag = ["strong", "del", "em"].find((name) => match.groups[name]);
    nodes.push(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", [code]));
    else if (tag) nodes.push(element(tag, inline(match.groups[tag], depth + 1)));
    else nodes.push(element("a", [label], { href: url, title: url, target: "_blank", rel: "noopener noreferrer" }));
  }
  return [...nodes, text.slice(end)];
}
