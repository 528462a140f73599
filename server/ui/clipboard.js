// Buttons that copy text.

import { button, element } from "./dom.js";

const OUTCOME_SHOWN_MS = 2000;

/** A button that copies what `text(button)` returns, and says for a moment whether it could. */
export function copyButton(description, text) {
  let reset;
  const onClick = async () => {
    node.textContent = (await copy(text(node))) ? "Copied" : "Could not copy";
    clearTimeout(reset);
    reset = setTimeout(() => (node.textContent = "Copy"), OUTCOME_SHOWN_MS);
  };
  const node = button("Copy", onClick, { className: "quiet", title: description });
  return node;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another host there is no `navigator.clipboard`.
    return copyBySelecting(text);
  }
}

function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = element("textarea", [], { value: text, readOnly: true, className: "off-screen" });
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return copied;
}
