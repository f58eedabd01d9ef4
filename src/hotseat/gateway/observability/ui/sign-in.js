// The sign-in form. A change of key reloads the page, so that no data of the previous key remains.

import { fetchJson, getApiKey, setApiKey } from "./api.js";
import { $, setText } from "./dom.js";
import { store } from "./store.js";

const form = $("#sign-in");
const errorView = $(".error", form);

export function showSignIn() {
  if (!form.hidden) return;
  document.body.classList.add("signed-out");
  form.hidden = false;
  if (getApiKey()) setText(errorView, "The gateway no longer accepts your key. Sign in with another.");
  setApiKey("");
  form.elements.key.focus();
}

export function renderSession() {
  const { requires_key: requiresKey, key: keyName, is_restricted: isRestricted } = store.session;
  $("#account").hidden = !requiresKey;
  $("#sign-out").hidden = !getApiKey(); // a proxy or the browser may supply the key
  setText($("#account .name"), keyName ?? "");
  document.body.classList.toggle("restricted", isRestricted);
}

function switchKey(key) {
  setApiKey(key);
  location.reload();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const key = form.elements.key.value.trim();
  setText(errorView, "");
  try {
    await fetchJson("hotseat/session", { key });
    switchKey(key);
  } catch (error) {
    const isKeyRejected = error.code === "invalid_api_key";
    setText(errorView, isKeyRejected ? "The gateway does not accept this key. Check it and try again." : error.message);
    form.elements.key.select();
  }
};
$("#sign-out").onclick = () => switchKey("");
