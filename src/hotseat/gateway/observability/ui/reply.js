// One exchange in the playground: the input, the model's output as plain text, and the request's progress.

import { $, cloneTemplate, setModelColor, setText } from "./dom.js";
import { formatCount, formatDuration, formatRate, joinParts } from "./format.js";

const BOTTOM_TOLERANCE_PX = 40;

export class Reply {
  text = "";
  note = "";
  #container;
  #node = cloneTemplate("exchange");
  #startedAtMs = performance.now();
  #firstDeltaAtMs = 0;
  #deltaCount = 0;

  constructor(container, model, input) {
    this.#container = container;
    setText($(".input", this.#node), input);
    setText($(".name", this.#node), model);
    setModelColor(this.#node, model);
    container.append(this.#node);
    this.showProgress(null);
    container.scrollTop = container.scrollHeight;
  }

  appendDelta(text, reasoning) {
    if (!text && !reasoning) return;
    this.text += text;
    this.#deltaCount++;
    this.#firstDeltaAtMs ||= performance.now();
    this.#updateContent(() => {
      if (text) $(".output", this.#node).append(text);
      if (reasoning) $(".reasoning", this.#node).append(reasoning);
    });
  }

  showScores(caption, rows) {
    const createRow = ({ score, text, detail = "" }) => {
      const row = cloneTemplate("score");
      setText($("b", row), score.toFixed(3));
      setText($("span", row), text);
      setText($("code", row), detail);
      return row;
    };
    this.#updateContent(() => {
      setText($(".reasoning", this.#node), caption);
      $(".scores", this.#node).append(...rows.map(createRow));
    });
  }

  /** `request` is the row of the gateway's request list, if it is known. */
  showProgress(request) {
    const elapsedTime = formatDuration((performance.now() - this.#startedAtMs) / 1000);
    if (this.#deltaCount) this.#setStatus("running", joinParts("Generating", this.#estimateRate()));
    else if (request?.state === "waiting") {
      this.#setStatus("waiting", joinParts(`Waiting for ${elapsedTime}`, request.wait_reason));
    } else this.#setStatus("running", request ? `Processing for ${elapsedTime}` : "Sending");
  }

  showResult(request, errorMessage) {
    const rate = request?.tokens_per_second ? `${formatRate(request.tokens_per_second)} tokens/s` : null;
    this.#updateContent(() => setText($(".error", this.#node), errorMessage));
    this.#setStatus("finished", joinParts(
      this.note,
      request?.generated_tokens && `${formatCount(request.generated_tokens)} tokens`,
      rate ?? this.#estimateRate(),
      request?.queue_s >= 0.05 && `queued ${formatDuration(request.queue_s)}`,
      request && `total ${formatDuration(request.duration_s)}`,
    ));
  }

  /** Most backends stream one token in each event, and report exact counts only at the end. */
  #estimateRate() {
    const durationS = (performance.now() - this.#firstDeltaAtMs) / 1000;
    return this.#deltaCount > 1 && `about ${formatRate((this.#deltaCount - 1) / durationS)} tokens/s`;
  }

  #setStatus(state, text) {
    this.#node.dataset.state = state;
    this.#updateContent(() => setText($(".status", this.#node), text));
  }

  /** Call `update`, and keep the end in view unless the user has scrolled up. */
  #updateContent(update) {
    const container = this.#container;
    const isAtEnd = container.scrollHeight - container.scrollTop - container.clientHeight <= BOTTOM_TOLERANCE_PX;
    update();
    if (isAtEnd) container.scrollTop = container.scrollHeight;
  }
}
