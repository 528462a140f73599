// Keeps the end of the conversation in view, until the reader scrolls up, presses or selects in it.
// Scrolling to the end hands the view back.

import { byId } from "./dom.js";

/** A growing reply moves the end away, so getting this near to it counts. */
const NEAR_END_PX = 40;

const scroller = byId("scroller");
let following = true;
let lastTop = 0;

export function follow() {
  following = true;
  update();
}

function letGo() {
  following = false;
}

function distanceToEnd() {
  return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
}

function update() {
  if (following) {
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }
  byId("to-end").hidden = distanceToEnd() < NEAR_END_PX;
}

function onScroll() {
  const moved = scroller.scrollTop - lastTop;
  lastTop = scroller.scrollTop;
  // Content that shrinks also moves the view up, but leaves it at the very end.
  if (moved < 0 && distanceToEnd() > 1) following = false;
  if (moved > 0 && distanceToEnd() < NEAR_END_PX) following = true;
  byId("to-end").hidden = distanceToEnd() < NEAR_END_PX;
}

function onWheel(event) {
  // A smooth scroll starts too slowly to outrun the next frame.
  if (event.deltaY < 0) letGo();
}

function onSelectionChange() {
  const selection = getSelection();
  if (!selection.isCollapsed && scroller.contains(selection.anchorNode)) letGo();
}

scroller.addEventListener("scroll", onScroll);
scroller.addEventListener("wheel", onWheel, { passive: true });
scroller.addEventListener("pointerdown", letGo);
scroller.addEventListener("keydown", letGo);
document.addEventListener("selectionchange", onSelectionChange);
byId("to-end").addEventListener("click", follow);

const sizes = new ResizeObserver(update);
sizes.observe(scroller);
sizes.observe(byId("turns"));
