// The request list, and the usage by key.

import { cancelRequest, fetchJson } from "./api.js";
import { $, cloneTemplate, reconcileChildren, setModelColor, setText } from "./dom.js";
import { showError } from "./errors.js";
import { formatCount, formatDuration, formatRate, joinParts } from "./format.js";
import { findPointerTarget, preservePointerTarget } from "./pointer.js";
import { Subscription } from "./subscription.js";

const MAX_ROWS_PER_STATE = 50;
const MAX_ROWS = 6 * MAX_ROWS_PER_STATE; // while the order is frozen, and new rows are appended
const USAGE_FIELDS = ["requests", "prompt_tokens", "cached_tokens", "generated_tokens", "queue_s", "running_s"];

let shownRequests = [];

export const requestSubscription = new Subscription(async (signal) => {
  const { requests } = await fetchJson("hotseat/requests", { query: { limit: MAX_ROWS_PER_STATE } });
  const { usage } = await fetchJson("hotseat/usage");
  if (signal.aborted) return;
  shownRequests = findPointerTarget("#requests") ? mergeInShownOrder(requests) : requests;
  preservePointerTarget(() => {
    reconcileChildren($("#requests"), shownRequests, ({ id }) => id, createRequestRow, updateRequestRow);
  });
  const isTruncated = ["running", "waiting"].some(
    (state) => requests.filter((request) => request.state === state).length === MAX_ROWS_PER_STATE,
  );
  setText($("#requests-truncation"), isTruncated ? `first ${MAX_ROWS_PER_STATE} of each state` : "");
  renderUsage(usage);
});

/** Return `requests` with the shown rows at their current indexes, so that no button moves under the pointer. */
function mergeInShownOrder(requests) {
  // A row that is no longer listed has finished. Its counts are unknown.
  const requestsById = new Map(shownRequests.map((request) => [request.id, { ...request, state: "finished" }]));
  for (const request of requests) requestsById.set(request.id, request);
  return [...requestsById.values()].slice(0, MAX_ROWS);
}

function createRequestRow({ id, model }) {
  const row = cloneTemplate("request");
  const button = $(".cancel", row);
  button.ariaLabel = `Cancel request ${id} for ${model}`;
  button.onclick = async () => {
    await cancelRequest(id).catch((error) => showError(error.message));
    requestSubscription.restart();
  };
  return row;
}

function updateRequestRow(row, request) {
  const { client, state } = request;
  const formatOptionalDuration = (seconds) => (seconds === null ? "" : formatDuration(seconds));
  const startTime = new Date(request.started_at * 1000).toLocaleTimeString();
  row.dataset.kind = request.outcome ?? state;
  setModelColor(row, request.model);
  const textsByClass = {
    name: request.model || "no model",
    tag: request.outcome ?? state,
    client: joinParts(client.key, client.address, client.user_agent),
    note: joinParts(describeState(request), request.route, startTime, request.id),
    queue: formatOptionalDuration(request.queue_s),
    "first-token": formatOptionalDuration(request.time_to_first_token_s),
    duration: formatOptionalDuration(request.duration_s),
    prompt: formatCount(request.prompt_tokens),
    cached: formatCount(request.cached_tokens),
    generated: formatCount(request.generated_tokens),
    rate: formatRate(request.tokens_per_second),
  };
  for (const [className, text] of Object.entries(textsByClass)) setText($(`.${className}`, row), text);
  for (const node of row.querySelectorAll(".client, .note")) node.title = node.textContent;
  $(".cancel", row).hidden = state === "finished";
}

function describeState(request) {
  if (request.cancelled_by) return `by ${request.cancelled_by}`;
  return request.outcome === "failed" ? joinParts(request.status, request.error_code) : request.wait_reason;
}

/** Show the total of each key, followed by its models. */
function renderUsage(usage) {
  const rows = [...Map.groupBy(usage, ({ key }) => key)].flatMap(([key, entries]) => {
    const sumField = (field) => [field, entries.reduce((sum, entry) => sum + entry[field], 0)];
    return [{ key, model: null, ...Object.fromEntries(USAGE_FIELDS.map(sumField)) }, ...entries];
  });
  $("#usage-card").hidden = !rows.length;
  const getKey = ({ key, model }) => JSON.stringify([key, model]);
  reconcileChildren($("#usage tbody"), rows, getKey, () => cloneTemplate("usage-row"), (node, row) => {
    node.classList.toggle("total", row.model === null);
    setText(node.cells[0], row.model === null ? (row.key ?? "No key") : row.model || "no model");
    USAGE_FIELDS.forEach((field, index) => {
      setText(node.cells[index + 1], (field.endsWith("_s") ? formatDuration : formatCount)(row[field]));
    });
  });
}
