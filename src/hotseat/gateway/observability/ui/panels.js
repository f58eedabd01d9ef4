// The totals, and the panels for memory, peers, the queue, reservations and decisions.

import { $, cloneTemplate, reconcileChildren, setModelColor, setText } from "./dom.js";
import { formatDuration, formatSize, joinParts } from "./format.js";
import { selectModel } from "./playground.js";
import { formatTimeOfDay, store } from "./store.js";

const MIN_VISIBLE_RAM_FRACTION = 0.05;
const MAX_FAILURE_LINES = 3;

let dismissedAdvice = "";
$("#advice button").onclick = () => {
  dismissedAdvice = store.frame.advice;
  renderPanels();
};

export function renderPanels() {
  const { frame, models } = store;
  const sumOverModels = (getCount) => [...models.values()].reduce((sum, model) => sum + getCount(model), 0);
  setText($("#loaded-count"), sumOverModels((model) => ["ready", "draining"].includes(model.state)));
  setText($("#running-count"), sumOverModels((model) => model.leases));
  setText($("#waiting-count"), frame.waiting);
  $("#waiting-count").classList.toggle("nonzero", frame.waiting > 0);
  setText($("#advice p"), frame.advice);
  $("#advice").hidden = !frame.advice || frame.advice === dismissedAdvice;

  const usages = [...frame.devices.map(getDeviceUsage), ...Object.entries(frame.limits).flatMap(getRamUsage)];
  reconcileChildren($("#memory"), usages, (usage) => usage.name, () => cloneTemplate("device"), updateDeviceCard);
  renderPeers();

  const isQueueTruncated = frame.waiting > frame.queue.length;
  setText($("#queue-truncation"), isQueueTruncated ? `first ${frame.queue.length} of ${frame.waiting}` : "");
  renderRows("#queue", frame.queue, (request) => ({
    model: request.models[0],
    name: request.name,
    kind: request.due ? "starving" : "",
    tag: joinParts(request.due && "starving", formatPriority(request)),
    time: formatDuration(request.waited_s),
    reason: request.reason,
  }));
  renderRows("#reservations", frame.leases, (lease) => ({
    name: lease.name,
    tag: joinParts(lease.paused && "paused", formatPriority(lease)),
    time: formatDuration(lease.age_s),
    reason: joinParts(lease.memory_bytes && formatSize(lease.memory_bytes), lease.exclusive && "exclusive access"),
  }));
  renderRows("#decisions", store.decisions, (decision) => ({
    model: models.has(decision.model) && decision.model,
    name: decision.model,
    kind: decision.kind,
    tag: decision.kind,
    time: (decision.timeOfDay ??= formatTimeOfDay(decision.at_s)),
    reason: describeDecision(decision),
  }));
}

const formatPriority = ({ priority }) => priority && `priority ${priority}`;

/** The text of a failure quotes the backend's output, whose last lines have the cause. */
function describeDecision({ kind, text }) {
  const [summary, ...outputLines] = text.trimEnd().split("\n");
  const isTruncated = kind === "failed" && outputLines.length > MAX_FAILURE_LINES;
  return isTruncated ? [summary, "…", ...outputLines.slice(-MAX_FAILURE_LINES)].join("\n") : text;
}

function renderPeers() {
  const peerModels = [...store.catalog.values()].filter(({ peer }) => peer !== null);
  $("#peers-card").hidden = !peerModels.length;
  reconcileChildren($("#peers"), peerModels, ({ id }) => id, () => cloneTemplate("peer-model"), (item, { id }) => {
    setText($("a", item), id);
    $("a", item).onclick = () => selectModel(id);
  });
}

function renderRows(selector, items, buildRow) {
  const getKey = (item, index) => item.id ?? index;
  reconcileChildren($(selector), items, getKey, () => cloneTemplate("row"), (node, item) => {
    const row = buildRow(item);
    setModelColor(node, row.model);
    node.dataset.kind = row.kind ?? "";
    for (const field of ["name", "tag", "reason"]) setText($(`.${field}`, node), row[field]);
    setText($("time", node), row.time);
  });
}

function getDeviceUsage(device) {
  const { name, node, capacity_bytes: capacityBytes, used_bytes: usedBytes, taken_bytes: externalBytes } = device;
  const allocations = store.frame.seats
    .filter((replica) => name in replica.device_bytes && store.models.has(replica.model))
    .map(({ id, model, state, device_bytes }) => ({ id, model, state, name: model, bytes: device_bytes[name] }));
  // Without a budget, memory is not accounted, but model sizes are still measured.
  if (capacityBytes === null) {
    for (const allocation of allocations) allocation.bytes ||= store.models.get(allocation.model).size_bytes ?? 0;
  }
  const reservedBytes = usedBytes - allocations.reduce((sum, allocation) => sum + allocation.bytes, 0);
  if (reservedBytes > 0) allocations.push({ id: "reserved", name: "reserved", bytes: reservedBytes });
  if (externalBytes) {
    allocations.push({ id: "external", name: "other programs", bytes: externalBytes, state: "external" });
  }
  const totalBytes = allocations.reduce((sum, allocation) => sum + allocation.bytes, 0);
  const physicalBytes = store.session.physical_bytes;
  const usage = { name, title: name, node, allocations };
  return capacityBytes === null
    ? { ...usage, capacityBytes: node ? null : physicalBytes, usedBytes: totalBytes, isUnbudgeted: true }
    : { ...usage, capacityBytes, usedBytes: usedBytes + externalBytes };
}

/** Host RAM is a separate limit unless it is the device. Return [] for other limits, and for negligible usage. */
function getRamUsage([name, [usedBytes, capacityBytes]]) {
  if (!/(^|\/)ram$/.test(name) || usedBytes < capacityBytes * MIN_VISIBLE_RAM_FRACTION) return [];
  const allocations = [{ id: "models", name: "models", bytes: usedBytes }];
  return [{ name, title: "RAM", node: name.slice(0, -"/ram".length), capacityBytes, usedBytes, allocations }];
}

function updateDeviceCard(card, { title, node, capacityBytes, usedBytes, allocations, isUnbudgeted }) {
  setText($("h2", card), node ? title.replace(`${node}/`, "") : title);
  setText($(".node", card), node);
  setText($(".usage b", card), usedBytes || capacityBytes ? formatSize(usedBytes) : "");
  const capacityText = capacityBytes !== null && `of ${formatSize(capacityBytes)}`;
  setText($(".usage span", card), joinParts(capacityText, isUnbudgeted && "no budget"));
  const getKey = (allocation) => allocation.id;

  const usageBar = $(".usage-bar", card);
  const scaleBytes = Math.max(usedBytes, capacityBytes, 1);
  reconcileChildren(usageBar, allocations, getKey, () => document.createElement("i"), (segment, allocation) => {
    setModelColor(segment, allocation.model);
    segment.title = allocation.name;
    segment.dataset.state = allocation.state ?? "";
    segment.style.setProperty("--segment-width", `${(100 * allocation.bytes) / scaleBytes}%`);
  });

  // Without a budget, the memory of other programs is not measured.
  const hasFreeCapacity = !isUnbudgeted && capacityBytes > usedBytes;
  const free = hasFreeCapacity ? [{ id: "free", name: "free", bytes: capacityBytes - usedBytes }] : [];
  const createItem = () => cloneTemplate("allocation");
  reconcileChildren($(".allocations", card), [...allocations, ...free], getKey, createItem, (item, allocation) => {
    setModelColor(item, allocation.model);
    item.classList.toggle("free", allocation.id === "free");
    setText($(".name", item), allocation.name);
    setText($(".muted", item), allocation.bytes ? formatSize(allocation.bytes) : "");
  });
}
