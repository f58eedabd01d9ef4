// Keeps live updates from moving a button away from the pointer, or another button under it.

import { $ } from "./dom.js";

const POINTER_IDLE_TIMEOUT_MS = 5000;

let lastPointerEvent = null;
for (const type of ["pointermove", "pointerdown", "wheel"]) {
  addEventListener(type, (event) => (lastPointerEvent = event), { passive: true });
}

/** Return the element under a pointer that was recently used, if it is within one that matches `selector`. */
export function findPointerTarget(selector) {
  if (!lastPointerEvent || performance.now() - lastPointerEvent.timeStamp > POINTER_IDLE_TIMEOUT_MS) return null;
  return document.elementFromPoint(lastPointerEvent.clientX, lastPointerEvent.clientY)?.closest(selector) ?? null;
}

/** Call `render`, and scroll by the distance that it moved the row under the pointer. */
export function preservePointerTarget(render) {
  const row = findPointerTarget(".lane, .request");
  // The memory cards must not shrink meanwhile, because the page cannot scroll above its top.
  $("#memory").style.minHeight = row ? `${$("#memory").getBoundingClientRect().height}px` : "";
  const previousTop = row?.getBoundingClientRect().top;
  render();
  const offsetPx = row?.isConnected ? row.getBoundingClientRect().top - previousTop : 0;
  if (offsetPx) scrollBy(0, offsetPx);
}
