// The model list: one lane for each model, with its state, its timeline and its buttons.

import { resolveUrl } from "./api.js";
import { GRID_INTERVAL_COUNT, drawLane, drawLegendSwatch } from "./canvas.js";
import { $, cloneTemplate, reconcileChildren, setModelColor, setText } from "./dom.js";
import { formatFailure, showFailure } from "./errors.js";
import { formatDuration, formatModelNames, formatSize, joinParts } from "./format.js";
import { showLog } from "./logs.js";
import { renderOperationButton } from "./operations.js";
import { selectModel } from "./playground.js";
import { QUEUE_TRACK, RESERVATIONS_LANE, formatTimeOfDay, getFailure, getGatewayTime, store } from "./store.js";

const COLLAPSE_THRESHOLD = 8; // with more models than this, the inactive ones are hidden
const TYPICAL_LANE_WIDTH_PX = 800;
const LEGEND_ACTIVITIES = ["loading", "busy", "draining", "held", "idle", "parked", "freeing", "waiting"];
const reducedMotionQuery = matchMedia("(prefers-reduced-motion: reduce)");

const lanesInViewport = new Set();
const shownLaneNames = new Set(); // in display order
let isExpanded = false;
let selectedSpan = null; // the span that the tooltip describes

const getWindowS = () => Number($("#time-window :checked").value);
const getSpansInWindow = (name) =>
  (store.spansByLane.get(name) ?? []).filter((span) => span.endS > getGatewayTime() - getWindowS());

const viewportObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) lanesInViewport[isIntersecting ? "add" : "delete"](target);
  drawLanes();
}, { root: $(".scroll-container"), rootMargin: "100px" });

export function renderTimeline() {
  if (!store.frame) return;
  const hasReservations = shownLaneNames.has(RESERVATIONS_LANE) || getSpansInWindow(RESERVATIONS_LANE).length > 0;
  const allNames = [...(hasReservations ? [RESERVATIONS_LANE] : []), ...store.models.keys()];
  const isCollapsible = store.models.size > COLLAPSE_THRESHOLD;
  const filterTerms = isCollapsible ? $("#filter").value.toLowerCase().split(/\s+/).filter(Boolean) : [];
  const shownNames = selectLaneNames(allNames, isCollapsible, filterTerms);

  reconcileChildren($("#lanes"), shownNames, (name) => name, createLane, updateLane);
  for (const lane of lanesInViewport) {
    if (lane.isConnected) continue;
    viewportObserver.unobserve(lane);
    lanesInViewport.delete(lane);
  }

  $("#filter").hidden = !isCollapsible;
  const expandButton = $("#expand");
  const hasHiddenLanes = shownNames.length < allNames.length;
  expandButton.hidden = !isCollapsible || filterTerms.length > 0 || !(isExpanded || hasHiddenLanes);
  setText(expandButton, isExpanded ? "Show fewer" : `Show all ${store.models.size} models`);
  renderAxis();
  drawLanes();
}

/** Return the lanes to show. A shown lane keeps its index until `resetLaneOrder`, and further lanes are appended. */
function selectLaneNames(allNames, isCollapsible, filterTerms) {
  const existingNames = new Set(allNames);
  for (const name of shownLaneNames) if (!existingNames.has(name)) shownLaneNames.delete(name);
  const matchingNames = allNames.filter((name) => matchesFilter(name, filterTerms));
  for (const name of matchingNames) {
    if (!isCollapsible || getSpansInWindow(name).length || getFailure(name)) shownLaneNames.add(name);
  }
  const minLaneCount = isExpanded || filterTerms.length ? Infinity : COLLAPSE_THRESHOLD;
  for (const name of matchingNames) if (shownLaneNames.size < minLaneCount) shownLaneNames.add(name);
  return [...shownLaneNames];
}

function matchesFilter(name, filterTerms) {
  const entry = store.catalog.get(name);
  const text = [name, entry?.name, ...(entry?.aliases ?? [])].join(" ").toLowerCase();
  return filterTerms.every((term) => text.includes(term));
}

function resetLaneOrder() {
  shownLaneNames.clear();
  renderTimeline();
}

function renderAxis() {
  const getAgeS = (_, index) => getWindowS() * (1 - index / GRID_INTERVAL_COUNT);
  const labels = Array.from({ length: GRID_INTERVAL_COUNT + 1 }, getAgeS).map(formatTickLabel);
  reconcileChildren($("#ticks"), labels, String, () => document.createElement("span"), setText);
}

function formatTickLabel(ageS) {
  if (ageS >= 60) return `−${Math.floor(ageS / 60)} min${ageS % 60 ? ` ${ageS % 60} s` : ""}`;
  return ageS ? `−${ageS} s` : "now";
}

function createLane(name) {
  const lane = cloneTemplate("lane");
  const canvas = $("canvas", lane);
  const title = name || "Reservations";
  setText($(".name", lane), title);
  canvas.ariaLabel = `Timeline of ${title}. Use the arrow keys to select an interval.`;
  canvas.onpointermove = canvas.onpointerdown = (event) => selectSpan(lane, findSpanAtPointer(lane, event));
  canvas.onpointerleave = (event) => event.pointerType === "mouse" && clearSelection();
  canvas.onblur = clearSelection;
  canvas.onkeydown = (event) => handleTimelineKey(lane, event);
  $(".failure", lane).onclick = () => showFailure(name, getFailure(name));
  Object.assign($(".playground-link", lane), { ariaLabel: `Try ${name}`, onclick: () => selectModel(name) });
  Object.assign($(".log-button", lane), { ariaLabel: `Log of ${name}`, onclick: () => showLog(name) });
  const upstreamUrl = resolveUrl(`upstream/${encodeURIComponent(name)}/`);
  Object.assign($(".upstream-link", lane), { ariaLabel: `Web UI of ${name}`, href: upstreamUrl });
  viewportObserver.observe(lane);
  return lane;
}

function updateLane(lane, name) {
  setModelColor(lane, store.spansByLane.has(name) ? name : "");
  const model = store.models.get(name);
  const entry = store.catalog.get(name); // reservations and internal models have none
  $(".actions", lane).hidden = !entry;
  setText($(".other-names", lane), entry ? formatModelNames(entry) : "");
  if (!model) return setText($(".state", lane), `${store.frame.leases.length} active`);
  const replicas = store.frame.seats.filter((replica) => replica.model === name);
  const idleActivity = replicas.some((replica) => replica.held) ? "held" : "idle";
  const failure = ["unloaded", "freeing"].includes(model.state) && getFailure(name);
  const readyActivity = model.leases ? "busy" : idleActivity;
  const activity = failure ? "failed" : model.state === "ready" ? readyActivity : model.state;
  $(".failure", lane).hidden = !failure;
  setText($(".failure span", lane), failure ? formatFailure(failure) : "");
  lane.dataset.state = activity;
  setText($(".state", lane), activity + (model.leases > 1 ? ` ×${model.leases}` : ""));
  const bytes = model.resident_bytes || model.size_bytes;
  const nodes = [...new Set(replicas.map((replica) => replica.node))].filter(Boolean).join(", ");
  const expiry = activity === "idle" && model.expires_in_s !== null && `${formatDuration(model.expires_in_s)} left`;
  const detail = joinParts(model.waiting && `${model.waiting} waiting`, bytes && formatSize(bytes), nodes, expiry);
  setText($(".detail", lane), detail && `· ${detail}`);
  $(".detail", lane).title = detail;
  renderOperationButton($(".load-toggle", lane), name);
}

function findSpanAtPointer(lane, { offsetX, offsetY, target }) {
  const secondsPerPixel = getWindowS() / target.clientWidth;
  const timeS = getGatewayTime() - getWindowS() + offsetX * secondsPerPixel;
  const isOverQueueTrack = offsetY > target.clientHeight / 2 + 11;
  const getDistancePx = (span) =>
    Math.max(span.startS - timeS, timeS - span.endS, 0) / secondsPerPixel +
    ((span.track === QUEUE_TRACK) === isOverQueueTrack ? 0 : 2);
  const nearbySpans = getSpansInWindow(lane.key).filter((span) => getDistancePx(span) < 6);
  return nearbySpans.sort((a, b) => getDistancePx(a) - getDistancePx(b))[0];
}

function handleTimelineKey(lane, event) {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (event.key === "Escape") clearSelection();
  if (!offset) return;
  event.preventDefault();
  const spans = getSpansInWindow(lane.key);
  const index = spans.indexOf(selectedSpan);
  selectSpan(lane, index < 0 ? spans.at(-1) : (spans[index + offset] ?? selectedSpan));
}

function selectSpan(lane, span = null) {
  selectedSpan = span;
  $("#tooltip").hidden = !span;
  if (span) renderTooltip(lane, span);
  drawLanes();
}

const clearSelection = () => selectSpan(null, null);

function renderTooltip(lane, span) {
  const tooltip = $("#tooltip");
  const [nowS, windowS] = [getGatewayTime(), getWindowS()];
  const endS = Math.min(span.endS, nowS);
  const isWaiting = span.track === QUEUE_TRACK && span.endS > endS;
  const request = isWaiting && store.frame.queue.find(({ models }) => models[0] === lane.key);
  const lines = [
    `${span.activity} for ${formatDuration(endS - span.startS)}`,
    request ? request.reason : span.reason,
    `from ${formatTimeOfDay(span.startS)}`,
  ];
  setText(tooltip, lines.filter(Boolean).join("\n"));

  const bounds = $("canvas", lane).getBoundingClientRect();
  const centerS = (Math.max(span.startS, nowS - windowS) + endS) / 2;
  const centerX = bounds.right - ((nowS - centerS) / windowS) * bounds.width;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const maxLeft = document.documentElement.clientWidth - width - 8;
  tooltip.style.left = `${Math.max(8, Math.min(centerX - width / 2, maxLeft))}px`;
  tooltip.style.top = `${bounds.top > height ? bounds.top - height + 6 : bounds.bottom}px`;
}

function drawLanes() {
  if (!store.frame) return;
  const nowS = getGatewayTime();
  for (const lane of lanesInViewport) {
    drawLane($("canvas", lane), store.spansByLane.get(lane.key) ?? [], nowS - getWindowS(), nowS, selectedSpan);
  }
}

/** Redraw whenever the lanes have scrolled by about one pixel. The browser suspends this loop in a hidden tab. */
function animateLanes() {
  if (store.isConnected) drawLanes();
  const delayMs = reducedMotionQuery.matches ? 1000 : (getWindowS() * 1000) / TYPICAL_LANE_WIDTH_PX;
  setTimeout(() => requestAnimationFrame(animateLanes), delayMs);
}

function renderLegend() {
  const createItem = (activity) => {
    const item = document.createElement("li");
    item.append(document.createElement("canvas"), activity);
    setModelColor(item, "");
    return item;
  };
  const updateItem = (item, activity) => drawLegendSwatch($("canvas", item), activity);
  reconcileChildren($("#legend"), LEGEND_ACTIVITIES, String, createItem, updateItem);
}

$("#time-window").onchange = $("#filter").oninput = resetLaneOrder;
$("#expand").onclick = () => {
  isExpanded = !isExpanded;
  if (!isExpanded) shownLaneNames.clear();
  renderTimeline();
};
addEventListener("keydown", (event) => {
  if (event.key !== "/" || !$("#filter").checkVisibility() || event.target.matches("#filter, select")) return;
  event.preventDefault();
  $("#filter").focus();
});
addEventListener("scroll", () => selectedSpan && clearSelection(), { capture: true });
addEventListener("resize", drawLanes);
matchMedia("(prefers-color-scheme: dark)").onchange = renderLegend;
new ResizeObserver(renderLegend).observe($("#legend")); // a canvas has no size while its view is hidden
renderLegend();
animateLanes();
