// Builds and updates nodes. Strings only ever become text nodes: the page never parses HTML.

export function byId(id) {
  return document.getElementById(id);
}

/** An element with these children, of which strings become text. */
export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) {
    if (child !== "") node.append(child);
  }
  return node;
}

export function button(label, onclick, properties = {}) {
  return element("button", [label], { type: "button", onclick, ...properties });
}

/** Makes `text` all that `parent` holds, and leaves alone what is already there. */
export function setText(parent, text) {
  patch(parent, [new Text(text)]);
}

/**
 * Makes the children of `parent`, from the index `start` on, look like the nodes `wanted`. It changes only what
 * differs, since a selection, the focus or a click that has begun would not outlive its node.
 */
export function patch(parent, wanted, start = 0) {
  const present = [...parent.childNodes].slice(start);
  for (const [index, node] of wanted.entries()) {
    if (index < present.length) patchNode(present[index], node);
    else parent.append(node);
  }
  for (const surplus of present.slice(wanted.length)) surplus.remove();
}

function patchNode(present, wanted) {
  // A button's label is its own affair: it may be saying "Copied".
  if (present instanceof HTMLButtonElement && wanted instanceof HTMLButtonElement) return;
  if (present.isEqualNode(wanted)) return;

  if (present instanceof Text && wanted instanceof Text) {
    patchText(present, wanted.data);
  } else if (present.cloneNode(false).isEqualNode(wanted.cloneNode(false))) {
    patch(present, [...wanted.childNodes]);
  } else {
    present.replaceWith(wanted);
  }
}

function patchText(node, wanted) {
  const present = node.data;
  let same = 0;
  while (same < present.length && present[same] === wanted[same]) same++;
  node.replaceData(same, present.length - same, wanted.slice(same));
}
