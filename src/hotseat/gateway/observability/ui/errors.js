// The error toast, and the dialog with a model's failure.

import { $, setText } from "./dom.js";

export function showError(message) {
  setText($("#error-toast p"), message);
  $("#error-toast").hidden = false;
}

export const hideError = () => ($("#error-toast").hidden = true);

export const formatFailure = ({ summary, cause }) => [cause, summary].filter(Boolean).join("\n");

export function showFailure(model, failure) {
  const dialog = $("#failure-dialog");
  setText($("h2", dialog), model);
  setText($(".error", dialog), formatFailure(failure));
  setText($("pre", dialog), failure.detail.slice(failure.summary.length).trim());
  dialog.showModal();
  $("pre", dialog).scrollTop = $("pre", dialog).scrollHeight;
}

$("#error-toast button").onclick = hideError;
