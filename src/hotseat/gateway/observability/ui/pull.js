// The form that pulls a model, and the progress of every client's pulls.

import { GatewayError, fetchJson, streamEvents } from "./api.js";
import { $, cloneTemplate, reconcileChildren, setText } from "./dom.js";
import { renderPlayground, selectModel } from "./playground.js";
import { refreshCatalog } from "./store.js";
import { Subscription } from "./subscription.js";

const form = $("#pull-form");
let activeController = null;
let ownPull = null; // the latest event of this page's pull
let listedPulls = [];

export const pullSubscription = new Subscription(async () => {
  const { is_allowed: isAllowed, pulls } = await fetchJson("hotseat/pulls");
  form.hidden = !isAllowed;
  $("#pull-forbidden").hidden = isAllowed;
  listedPulls = pulls;
  renderPulls();
});

function renderPulls() {
  const pulls = [...(ownPull ? [ownPull] : []), ...listedPulls.filter(({ model }) => model !== ownPull?.model)];
  reconcileChildren($("#pulls"), pulls, ({ model }) => model, () => cloneTemplate("pull"), (row, pull) => {
    setText($("p", row), pull.reason);
    if ("fraction" in pull) $("progress", row).value = pull.fraction;
  });
  setText($("button", form), activeController ? "Cancel" : "Pull");
  form.elements.model.readOnly = Boolean(activeController);
}

/** Return the id under which the gateway serves the model. */
async function pullModel(model, signal) {
  for await (const event of streamEvents("hotseat/pull", { method: "POST", query: { model }, signal })) {
    if (event.done) return event.model;
    ownPull = event;
    renderPulls();
  }
  throw new GatewayError(`The gateway closed the connection before it had pulled ${model}.`);
}

function showResult(text, isError = false) {
  setText($("#pull-result"), text);
  $("#pull-result").classList.toggle("error", isError);
}

$("button", form).onclick = (event) => {
  if (!activeController) return;
  event.preventDefault();
  // Neither a double click on Pull nor Enter in the field cancels.
  if (event.detail < 2 && document.activeElement !== form.elements.model) activeController.abort();
};

form.onsubmit = async (event) => {
  event.preventDefault();
  const model = form.elements.model.value.trim();
  activeController = new AbortController();
  ownPull = { model, reason: `${model}: queued` };
  showResult("");
  renderPulls();
  try {
    const modelId = await pullModel(model, activeController.signal);
    await refreshCatalog();
    renderPlayground();
    selectModel(modelId);
    showResult(`${modelId} is ready to use.`);
    form.reset();
  } catch (error) {
    const isCancelled = error.name === "AbortError";
    showResult(isCancelled ? `The pull of ${model} was cancelled.` : error.message, !isCancelled);
  }
  listedPulls = listedPulls.filter((pull) => pull.model !== model);
  activeController = ownPull = null;
  renderPulls();
};

// The gateway cancels a pull when its last client disconnects.
addEventListener("beforeunload", (event) => activeController && event.preventDefault());
