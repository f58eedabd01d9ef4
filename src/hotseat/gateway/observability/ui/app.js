// The entry point: follows the feed, and switches between the views.

import { apiEvents, fetchJson, streamEvents } from "./api.js";
import { $, setText } from "./dom.js";
import { hideError } from "./errors.js";
import { logSubscription, renderLogSources, reportGatewayRestart } from "./logs.js";
import { renderPanels } from "./panels.js";
import { renderPlayground } from "./playground.js";
import { preservePointerTarget } from "./pointer.js";
import { pullSubscription } from "./pull.js";
import { requestSubscription } from "./requests.js";
import { renderSession, showSignIn } from "./sign-in.js";
import { applyFrame, refreshCatalog, store } from "./store.js";
import { Subscription } from "./subscription.js";
import { renderTimeline } from "./timeline.js";

const FEED_TIMEOUT_MS = 8000;
const CATALOG_MAX_AGE_MS = 15_000; // a reload can change display names and peers without a change in the feed

const feedSubscription = new Subscription(async (signal) => {
  const timeoutController = new AbortController();
  let watchdog;
  const restartWatchdog = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => timeoutController.abort(), FEED_TIMEOUT_MS);
  };
  let message = "";
  try {
    restartWatchdog();
    await followFeed(AbortSignal.any([signal, timeoutController.signal]), restartWatchdog);
  } catch (error) {
    if (error.code && error.name !== "AbortError") message = error.message;
    throw error;
  } finally {
    clearTimeout(watchdog);
    if (!signal.aborted) setConnected(false, message);
  }
});

async function followFeed(signal, onFrame) {
  const session = await fetchJson("hotseat/session", { signal });
  if (store.session && store.session.instance !== session.instance) reportGatewayRestart();
  store.session = session;
  renderSession();
  let isFirstFrame = true;
  for await (const frame of streamEvents("hotseat/feed", { signal })) {
    onFrame();
    if (frame.names || performance.now() - store.catalogFetchedAtMs > CATALOG_MAX_AGE_MS) {
      await refreshCatalog();
      renderPlayground();
    }
    applyFrame(frame, isFirstFrame);
    isFirstFrame = false;
    setConnected(true);
    if (frame.names) renderLogSources();
    renderOverview();
  }
}

function renderOverview() {
  if (!store.frame) return;
  preservePointerTarget(() => {
    renderTimeline();
    renderPanels();
  });
}

function setConnected(isConnected, errorMessage) {
  store.isConnected = isConnected;
  document.body.classList.toggle("offline", !isConnected);
  setText($("#connection"), isConnected ? "Live" : "Reconnecting");
  $("#offline-notice").hidden = isConnected;
  const cause = errorMessage || "The gateway is unreachable.";
  setText($("#offline-notice"), `${cause} This page is out of date, and reconnects automatically.`);
  updateSubscriptions();
}

function updateSubscriptions() {
  const isOverviewLive = store.isConnected && !$("#overview").hidden;
  requestSubscription.setEnabled(isOverviewLive);
  logSubscription.setEnabled(isOverviewLive && !store.session.is_restricted);
  pullSubscription.setEnabled(store.isConnected && !$("#playground").hidden);
}

function renderView() {
  const viewName = location.hash === "#/playground" ? "playground" : "overview";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.view === viewName ? "page" : null;
    $(`#${link.dataset.view}`).hidden = link.dataset.view !== viewName;
  }
  hideError();
  updateSubscriptions();
  renderOverview();
}

apiEvents.addEventListener("unauthorized", () => {
  feedSubscription.setEnabled(false);
  setConnected(false);
  showSignIn();
});
addEventListener("hashchange", renderView);
renderView();
feedSubscription.setEnabled(true);
