// Repeats a stream or a poll. A browser allows six connections to a host across all its tabs, so a subscription runs
// only while it is enabled and its tab is visible.

export class Subscription {
  #runOnce;
  #intervalMs;
  #isEnabled = false;
  #controller = null;
  #timer = null;

  /** `runOnce(signal)` is called again `intervalMs` after it has settled. */
  constructor(runOnce, intervalMs = 1000) {
    this.#runOnce = runOnce;
    this.#intervalMs = intervalMs;
    document.addEventListener("visibilitychange", () => this.restart());
  }

  setEnabled(isEnabled) {
    if (isEnabled === this.#isEnabled) return;
    this.#isEnabled = isEnabled;
    this.restart();
  }

  async restart() {
    clearTimeout(this.#timer);
    this.#controller?.abort();
    if (document.hidden || !this.#isEnabled) return;
    const { signal } = (this.#controller = new AbortController());
    try {
      await this.#runOnce(signal);
    } catch (error) {
      // The feed's subscription reports a lost connection to the user.
      if (error.name !== "AbortError") console.warn(error);
    }
    if (!signal.aborted) this.#timer = setTimeout(() => this.restart(), this.#intervalMs);
  }
}
