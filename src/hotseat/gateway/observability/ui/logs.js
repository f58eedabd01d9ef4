// The log panel.

import { readText, sendRequest } from "./api.js";
import { $, reconcileChildren, setText } from "./dom.js";
import { store } from "./store.js";
import { Subscription } from "./subscription.js";

const MAX_CHARACTERS = 60_000;
const RENDER_DELAY_MS = 150;
const BOTTOM_TOLERANCE_PX = 30;
const ANSI_ESCAPE_PATTERN = /\x1b\[[0-9;?]*[A-Za-z]/g;
const OVERWRITTEN_TEXT_PATTERN = /^[^\n\r]*\r(?=[^\n])/gm; // before a carriage return, as in a progress bar

const logView = $("#log");
const sourceSelect = $("#log-source");
let logText = "";
let renderTimer = null;
let isFollowing = true;
let followedSize = ""; // of `logView`, when it last scrolled to its end

export const logSubscription = new Subscription(async (signal) => {
  const query = { follow: true, ...(sourceSelect.value && { model: sourceSelect.value }) };
  const response = await sendRequest("hotseat/logs", { query, signal });
  setLogText(""); // each response starts with the history
  for await (const chunk of readText(response)) setLogText(logText + chunk);
});

const getViewSize = () => `${logView.clientWidth}x${logView.clientHeight}`;
const isAtEnd = () => logView.scrollHeight - logView.scrollTop - logView.clientHeight <= BOTTOM_TOLERANCE_PX;
const hasSelection = () => !getSelection().isCollapsed && logView.contains(getSelection().anchorNode);

function setLogText(text) {
  logText = text.slice(-MAX_CHARACTERS);
  renderTimer ??= setTimeout(() => {
    // The event of a scroll that has just happened may not have been dispatched yet.
    if (isFollowing && getViewSize() === followedSize) isFollowing = isAtEnd();
    renderLog();
  }, RENDER_DELAY_MS);
}

/** Defer the update while the user has scrolled up or is selecting text. */
function renderLog() {
  clearTimeout(renderTimer);
  renderTimer = null;
  const isPaused = !isFollowing || hasSelection();
  $("#log-resume").hidden = !isPaused;
  if (isPaused) return setLogText(logText);
  setText(logView, logText.replace(ANSI_ESCAPE_PATTERN, "").replace(OVERWRITTEN_TEXT_PATTERN, ""));
  scrollToEnd();
}

function scrollToEnd() {
  logView.scrollTop = logView.scrollHeight;
  followedSize = getViewSize();
}

function resumeLog() {
  if (hasSelection()) getSelection().removeAllRanges();
  isFollowing = true;
  renderLog();
}

function resetLog() {
  logText = "";
  resumeLog();
  // A select truncates a long name.
  setText($("#log-model"), sourceSelect.value);
  logSubscription.restart();
}

export function reportGatewayRestart() {
  const time = new Date().toLocaleTimeString();
  setText($("#log-notice"), `The gateway restarted (reconnected at ${time}). Earlier lines were cleared.`);
  resetLog();
}

export function renderLogSources() {
  const previousSource = sourceSelect.value;
  const createOption = (name) => new Option(name || "All logs", name);
  const names = [...store.models.keys()].filter((name) => store.catalog.has(name));
  reconcileChildren(sourceSelect, ["", ...names], String, createOption, () => {});
  if (sourceSelect.value !== previousSource) resetLog();
}

export function showLog(model) {
  sourceSelect.value = model;
  resetLog();
  logView.focus();
}

logView.onscroll = () => {
  // A resize rewraps the lines, and may also cause a scroll event.
  if (isFollowing && getViewSize() !== followedSize) return scrollToEnd();
  isFollowing = isAtEnd();
  setLogText(logText);
};
new ResizeObserver(() => isFollowing && scrollToEnd()).observe(logView);
sourceSelect.onchange = resetLog;
$("#log-resume").onclick = resumeLog;
