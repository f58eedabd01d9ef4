// The HTTP client for the gateway. URLs are relative, to support a path prefix.

// Not localStorage: the backends' web UIs have the same origin, and open in other tabs.
const KEY_STORAGE_NAME = `hotseat-key:${location.pathname}`;
const UNREACHABLE_MESSAGE = "The gateway is unreachable. Check that hotseat is running.";
const DISCONNECTED_MESSAGE = "The connection to the gateway was lost before the response was complete.";
const QUERY_TIMEOUT_MS = 10_000;

/** Dispatches "unauthorized" when the gateway responds with 401. */
export const apiEvents = new EventTarget();

export class GatewayError extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }
}

export const getApiKey = () => sessionStorage.getItem(KEY_STORAGE_NAME) ?? "";
export const setApiKey = (key) => sessionStorage.setItem(KEY_STORAGE_NAME, key);

// The document's base URL is not used, because it may contain credentials, which fetch rejects.
export const resolveUrl = (path) => new URL(`../${path}`, location.origin + location.pathname);

/** Return the message of an error in the OpenAI format, or of a plain string. */
const getErrorMessage = (error) => (typeof error === "string" ? error : error?.message);

/** Return the response. Throw `GatewayError` unless it is successful, or the reason of `signal` if that aborts. */
export async function sendRequest(path, { query, json, label, key = getApiKey(), ...options } = {}) {
  const url = Object.assign(resolveUrl(path), { search: new URLSearchParams(query) });
  const headers = { "X-Requested-With": "hotseat" }; // suppresses the browser's password prompt
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  if (label) headers["X-Hotseat-Label"] = label;
  if (json) {
    headers["Content-Type"] = "application/json";
    options.body = JSON.stringify(json);
  }
  // Without no-store, the browser's cache serializes requests for the same URL.
  const response = await fetch(url, { ...options, headers, cache: "no-store" }).catch((error) => {
    throw error.name === "AbortError" ? error : new GatewayError(UNREACHABLE_MESSAGE);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  // A backend or a peer can also respond with 401.
  const isKeyRejected = response.status === 401 && body?.error?.code === "invalid_api_key";
  if (isKeyRejected && path.startsWith("hotseat/") && key === getApiKey()) {
    apiEvents.dispatchEvent(new Event("unauthorized"));
  }
  const message = getErrorMessage(body?.error ?? body?.detail) ?? `The gateway returned HTTP ${response.status}.`;
  throw new GatewayError(message, body?.error?.code);
}

export async function fetchJson(path, options) {
  const response = await sendRequest(path, { signal: AbortSignal.timeout(QUERY_TIMEOUT_MS), ...options });
  return response.json().catch((error) => {
    if (error.name === "AbortError") throw error;
    throw new GatewayError(error.name === "SyntaxError" ? "The response is not valid JSON." : DISCONNECTED_MESSAGE);
  });
}

export async function* readText(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let result; !(result = await reader.read()).done; ) yield result.value;
  } catch (error) {
    throw error.name === "AbortError" ? error : new GatewayError(DISCONNECTED_MESSAGE);
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** Yield the parsed JSON of each server-sent event. Throw `GatewayError` for an error event. */
export async function* streamEvents(path, options) {
  let buffer = "";
  for await (const chunk of readText(await sendRequest(path, options))) {
    const lines = (buffer + chunk).split("\n");
    buffer = lines.pop();
    for (const line of lines) {
      const data = line.startsWith("data:") && line.slice("data:".length).trim();
      if (!data || data === "[DONE]") continue;
      const event = JSON.parse(data);
      if (event.error) throw new GatewayError(getErrorMessage(event.error), event.error.code);
      yield event;
    }
  }
}

/** Return a value for the `label` option. `crypto.randomUUID` is unavailable over plain HTTP. */
export const createRequestLabel = () => `dashboard-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;

export const findRequest = async (label) => (await fetchJson("hotseat/requests", { query: { label } })).requests[0];

export async function cancelRequest(id) {
  try {
    await fetchJson(`hotseat/requests/${id}`, { method: "DELETE" });
  } catch (error) {
    if (error.code !== "request_finished") throw error;
  }
}
