// DOM helpers. Names, labels and log lines are inserted only through textContent, so they are never parsed as markup.

export const $ = (selector, root = document) => root.querySelector(selector);

export const cloneTemplate = (id) => $(`template#${id}`).content.firstElementChild.cloneNode(true);

/** Write `text` only if it differs, to preserve the selection and to avoid repeated screen reader announcements. */
export function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

/** Update the children of `parent` to match `items`. A node whose key remains keeps its focus and its transitions. */
export function reconcileChildren(parent, items, getKey, createNode, updateNode) {
  const keys = items.map(getKey);
  const keySet = new Set(keys);
  for (const node of [...parent.children]) if (!keySet.has(node.key)) node.remove();
  const nodesByKey = new Map([...parent.children].map((node) => [node.key, node]));
  let nextNode = parent.firstElementChild;
  const focusedElement = document.activeElement;
  items.forEach((item, index) => {
    const node = nodesByKey.get(keys[index]) ?? Object.assign(createNode(item), { key: keys[index] });
    if (node === nextNode) nextNode = nextNode.nextElementSibling;
    else parent.insertBefore(node, nextNode);
    updateNode(node, item);
  });
  // Moving a node removes its focus.
  if (focusedElement !== document.activeElement) focusedElement?.focus({ preventScroll: true });
}

// Orange is omitted, because it marks waiting requests.
const HUES = [258, 162, 330, 208, 12, 122, 296];
const huesByModel = new Map();

/**
 * Give `node` the color of `model`, or gray if there is none. Hues are assigned on first use, so that the active models
 * differ regardless of how many are configured.
 */
export function setModelColor(node, model) {
  if (model && !huesByModel.has(model)) huesByModel.set(model, HUES[huesByModel.size % HUES.length]);
  node.classList.add("model-colored");
  node.style.setProperty("--hue", huesByModel.get(model) ?? 260);
  node.style.setProperty("--chroma", model ? 0.135 : 0.015);
}
