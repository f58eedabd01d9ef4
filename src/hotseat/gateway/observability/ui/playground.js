// The playground's form. It runs one request at a time.

import { createRequestLabel, findRequest } from "./api.js";
import { $, reconcileChildren, setText } from "./dom.js";
import { formatModelNames, joinParts } from "./format.js";
import { Reply } from "./reply.js";
import { store } from "./store.js";
import { Subscription } from "./subscription.js";
import { TASKS } from "./tasks.js";

const PROGRESS_INTERVAL_MS = 400;

const form = $("#playground-form");
const modelSelect = form.elements.model;
let chatHistory = [];
let activeRun = null;

const progressSubscription = new Subscription(async (signal) => {
  const { label, reply } = activeRun;
  const request = await findRequest(label);
  if (!signal.aborted) reply.showProgress(request);
}, PROGRESS_INTERVAL_MS);

export function renderPlayground() {
  const previousModel = modelSelect.value;
  const updateOption = (option, { id, name }) => setText(option, joinParts(id, name !== id && name));
  const models = [...store.catalog.values()];
  reconcileChildren(modelSelect, models, ({ id }) => id, ({ id }) => new Option("", id), updateOption);
  const defaultModel = models.find(({ kinds }) => !kinds.length || kinds.includes("chat")) ?? models[0];
  modelSelect.value = store.catalog.has(previousModel) ? previousModel : defaultModel?.id;
  renderModel(modelSelect.value !== previousModel);
}

export function selectModel(id) {
  if (!store.catalog.has(id)) return;
  modelSelect.value = id;
  renderModel(true);
}

/** Offer the tasks that the selected model serves, or all of them if its kind is unknown. */
function renderModel(hasChanged) {
  const model = store.catalog.get(modelSelect.value);
  const knownKinds = model?.kinds.filter((kind) => kind in TASKS) ?? [];
  const kinds = knownKinds.length ? knownKinds : Object.keys(TASKS);
  for (const radio of form.elements.task) radio.parentElement.hidden = !kinds.includes(radio.value);
  if (hasChanged || !kinds.includes(form.elements.task.value)) form.elements.task.value = kinds[0];
  const description = model && joinParts(model.id, formatModelNames(model), model.description);
  setText($("#model-description"), description ?? "No models are configured. Pull one to start.");
  renderTask();
}

function renderTask() {
  for (const fieldset of form.querySelectorAll("[data-task]")) {
    fieldset.hidden = fieldset.disabled = fieldset.dataset.task !== form.elements.task.value;
  }
}

function setActiveRun(run) {
  activeRun = run;
  progressSubscription.setEnabled(Boolean(run));
  $("#send").ariaDisabled = Boolean(run);
  $("#stop").disabled = !run;
}

async function runTask(fields) {
  const task = TASKS[fields.task];
  const [label, controller] = [createRequestLabel(), new AbortController()];
  const reply = new Reply($("#exchanges"), fields.model, task.describeInput(fields));
  const messageInput = form.elements.message;
  let errorMessage = "";
  setActiveRun({ label, controller, reply });
  if (fields.message) messageInput.value = "";
  try {
    await task.run(fields, { method: "POST", label, signal: controller.signal }, reply, chatHistory);
  } catch (error) {
    if (controller.signal.aborted) reply.note = "stopped";
    else errorMessage = error.message;
    if (fields.message && !reply.text) messageInput.value ||= fields.message; // for a retry
  }
  setActiveRun(null);
  reply.showResult(await findRequest(label).catch(() => null), errorMessage);
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (!activeRun) runTask(Object.fromEntries(new FormData(form)));
};
form.elements.message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!activeRun) form.requestSubmit();
};
// The browser cannot report an invalid field inside a closed element.
$("#chat-options").addEventListener("invalid", () => ($("#chat-options").open = true), { capture: true });
modelSelect.onchange = () => renderModel(true);
$("#task-selector").onchange = renderTask;
$("#stop").onclick = () => activeRun?.controller.abort();
$("#clear").onclick = () => {
  activeRun?.controller.abort();
  chatHistory = [];
  $("#exchanges").replaceChildren();
};
renderTask();
