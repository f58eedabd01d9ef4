// The button that loads a model, unloads it or cancels its load. No operation holds a connection while it waits.

import { cancelRequest, createRequestLabel, fetchJson, findRequest } from "./api.js";
import { setText } from "./dom.js";
import { hideError, showError } from "./errors.js";
import { getFailure, store } from "./store.js";

const POLL_INTERVAL_MS = 500;
const DOUBLE_CLICK_INTERVAL_MS = 600; // the button ignores clicks for this long, because its operation changes

const submittedOperations = new Map(); // by model: the operation that was just clicked
const loadRequestIds = new Map(); // by model: the unfinished load that this page requested
const unloadingModels = new Set(); // those that this page asked to unload, and that still serve requests

const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));
const requestUnload = (model, force) =>
  fetchJson("hotseat/unload", { method: "POST", query: { model, wait: false, force } });

const OPERATIONS = {
  load: { label: "Load", title: "Queue a load", run: startLoad },
  cancel: {
    label: "Cancel",
    title: "Cancel the load",
    run: (model) => (loadRequestIds.has(model) ? cancelRequest(loadRequestIds.get(model)) : requestUnload(model, true)),
  },
  unload: {
    label: "Unload",
    title: "Unload once the running requests have finished",
    run: (model) => requestUnload(model, false).then(() => unloadingModels.add(model)),
  },
  force: {
    label: "Force",
    title: "Cancel the running requests, and unload",
    run: (model) => requestUnload(model, true),
  },
};

function selectOperation(model) {
  const { state, leases } = store.models.get(model);
  const isServing = ["ready", "draining"].includes(state);
  if (!isServing || !leases) unloadingModels.delete(model);
  if (loadRequestIds.has(model) && !isServing) return OPERATIONS.cancel;
  if (["unloaded", "freeing"].includes(state)) return OPERATIONS.load;
  if (store.session.is_restricted) return null;
  if (["loading", "waking"].includes(state)) return OPERATIONS.cancel;
  return unloadingModels.has(model) ? OPERATIONS.force : OPERATIONS.unload;
}

async function startLoad(model, onChange) {
  const label = createRequestLabel();
  const { id } = await fetchJson("hotseat/load", { method: "POST", query: { model, wait: false }, label });
  loadRequestIds.set(model, id);
  waitForLoad(model, label).finally(() => {
    if (loadRequestIds.get(model) === id) loadRequestIds.delete(model);
    onChange();
  });
}

async function waitForLoad(model, label) {
  let request;
  do {
    await sleep(POLL_INTERVAL_MS);
    request = await findRequest(label).catch(() => null);
  } while (request && !request.outcome);
  if (request?.outcome !== "failed") return;
  await sleep(POLL_INTERVAL_MS); // for the frame with the failure, which the model's lane shows
  if (!getFailure(model)) showError(`${model} was not loaded: ${request.error_code ?? request.status}. See the log.`);
}

export function renderOperationButton(button, model) {
  const isSubmitted = submittedOperations.has(model);
  const operation = submittedOperations.get(model) ?? selectOperation(model);
  button.style.visibility = operation ? "" : "hidden";
  if (!operation) return;
  setText(button, `${operation.label}${isSubmitted ? "…" : ""}`);
  // Setting `disabled` would remove the focus.
  Object.assign(button, { ariaLabel: `${button.textContent} ${model}`, ariaDisabled: isSubmitted });
  button.title = operation.title;
  button.onclick = () => isSubmitted || runOperation(operation, model, button);
}

async function runOperation(operation, model, button) {
  const renderButton = () => store.models.has(model) && renderOperationButton(button, model);
  submittedOperations.set(model, operation);
  hideError();
  renderButton();
  const submission = operation.run(model, renderButton).catch((error) => showError(error.message));
  await Promise.all([submission, sleep(DOUBLE_CLICK_INTERVAL_MS)]);
  submittedOperations.delete(model);
  renderButton();
}
