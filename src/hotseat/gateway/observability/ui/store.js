// The page's state, accumulated from the feed's frames.

import { fetchJson } from "./api.js";

const RETENTION_S = 3600;
const MAX_SPANS = 5000;
const MAX_DECISIONS = 100;
export const RESERVATIONS_LANE = "";
export const QUEUE_TRACK = -1;
const END_OF_TRACK = "unloaded";

export const store = {
  session: null,
  frame: null,
  catalog: new Map(), // the configured models and the peers' models, by id
  catalogFetchedAtMs: 0,
  isConnected: false,
  models: new Map(),
  spansByLane: new Map(), // each list is sorted by start time
  decisions: [], // newest first
};

let frameReceivedAtMs = 0;
let nextDecisionId = 0;
const openSpans = new Map(); // by track and lane

/** Return the gateway's clock, in seconds. It does not advance while the feed is disconnected. */
export const getGatewayTime = () =>
  store.frame.now_s + (store.isConnected ? (performance.now() - frameReceivedAtMs) / 1000 : 0);

/** Format a time on the gateway's clock as the local time of day. */
export const formatTimeOfDay = (timeS) =>
  new Date(performance.timeOrigin + frameReceivedAtMs - (store.frame.now_s - timeS) * 1000).toLocaleTimeString();

export const getFailure = (model) => (Object.hasOwn(store.frame.failures, model) ? store.frame.failures[model] : null);

export async function refreshCatalog() {
  const { models } = await fetchJson("hotseat/models");
  store.catalog = new Map(models.map((model) => [model.id, model]));
  store.catalogFetchedAtMs = performance.now();
}

export function applyFrame(frame, isFirstFrame) {
  if (isFirstFrame) {
    store.spansByLane.clear();
    openSpans.clear();
    store.decisions = [];
  }
  Object.assign(store, { frame, isConnected: true });
  frameReceivedAtMs = performance.now();
  if (frame.names) store.models = new Map(frame.names.map((name) => [name, store.models.get(name)]));
  for (const [name, model] of Object.entries(frame.models)) store.models.set(name, model);
  for (const change of frame.changes) applyChange(...change);
  pruneSpans(frame.now_s);
  const decisions = frame.decisions.map((decision) => ({ ...decision, id: nextDecisionId++ })).reverse();
  store.decisions = [...decisions, ...store.decisions].slice(0, MAX_DECISIONS);
}

/** End the track's open span, and start a span for `activity`. */
function applyChange(startS, lane, track, activity, reason) {
  const key = `${track} ${lane}`;
  const previous = openSpans.get(key);
  if (previous?.startS >= startS && previous.activity === activity) return;
  if (previous) previous.endS = startS;
  openSpans.delete(key);
  if (activity === END_OF_TRACK) return;
  if (!store.spansByLane.has(lane)) store.spansByLane.set(lane, []);
  const spans = store.spansByLane.get(lane);
  const row = previous?.row ?? findFreeRow(spans, startS);
  const span = { startS, endS: Infinity, track, row, activity, reason };
  spans.push(span);
  openSpans.set(key, span);
}

/** Return the first row that is unused at `timeS`. Concurrent replicas each get their own row of the lane. */
function findFreeRow(spans, timeS) {
  let row = 0;
  while (spans.some((span) => span.endS > timeS && span.track !== QUEUE_TRACK && span.row === row)) row++;
  return row;
}

function pruneSpans(nowS) {
  for (const [lane, spans] of store.spansByLane) {
    const cutoffS = Math.max(nowS - RETENTION_S, spans.at(-MAX_SPANS)?.startS ?? -Infinity);
    if (spans[0]?.endS < cutoffS || spans.length > 2 * MAX_SPANS) {
      store.spansByLane.set(lane, spans.filter((span) => span.endS >= cutoffS));
    }
  }
}
