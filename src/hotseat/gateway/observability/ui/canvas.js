// Draws the timeline of one lane. Color encodes the model and pattern encodes the activity, so no hue is essential.

import { formatDuration } from "./format.js";
import { QUEUE_TRACK } from "./store.js";

// Lengths are in CSS pixels.
const BAR_HEIGHT = 24;
const THIN_BAR_HEIGHT = 4;
const STRIPE_SPACING = 7;
const TEXT_PADDING = 7;
const MIN_TRUNCATED_TEXT_WIDTH = 64;
const FONT = "500 11px Inter, system-ui, sans-serif";
const COLOR_NAMES = ["model-color", "waiting", "border", "text", "muted", "surface", "text-on-model-color"];
export const GRID_INTERVAL_COUNT = 4;

const ACTIVITY_STYLES = {
  loading: { opacity: 0.22, stripeSlope: 1 },
  waking: { opacity: 0.22, stripeSlope: 1 },
  busy: { opacity: 1 },
  reserved: { opacity: 1 },
  draining: { opacity: 1, hasDashedEdge: true },
  held: { opacity: 0.2, hasOutline: true },
  idle: { opacity: 0.2 },
  paused: { opacity: 0.2 },
  parked: { opacity: 0.5, isThin: true },
  parking: { opacity: 0.1, stripeSlope: -1 },
  freeing: { opacity: 0.1, stripeSlope: -1 },
  waiting: { opacity: 1, isThin: true },
};

/** Resize and clear `canvas`, and return its context, its size and its colors from the style sheet. */
function prepareCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const [pixelWidth, pixelHeight] = [width, height].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== pixelWidth || canvas.height !== pixelHeight) {
    Object.assign(canvas, { width: pixelWidth, height: pixelHeight });
  }
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  Object.assign(context, { font: FONT, textBaseline: "middle" });
  const style = getComputedStyle(canvas);
  const colors = Object.fromEntries(COLOR_NAMES.map((name) => [name, style.getPropertyValue(`--${name}`)]));
  return { context, width, height, colors };
}

function drawBar(context, colors, activity, x, y, width, height) {
  const style = ACTIVITY_STYLES[activity];
  if (style.isThin) [y, height] = [y + height - THIN_BAR_HEIGHT, THIN_BAR_HEIGHT];
  context.save();
  context.fillStyle = context.strokeStyle = activity === "waiting" ? colors.waiting : colors["model-color"];
  context.beginPath();
  context.roundRect(x, y, width, height, 4);
  context.globalAlpha = style.opacity;
  context.fill();
  context.globalAlpha = 1;
  if (width > 2 && (style.hasOutline || style.stripeSlope || style.hasDashedEdge)) {
    context.clip();
    context.lineWidth = 3;
    if (style.stripeSlope) {
      const isRising = style.stripeSlope > 0;
      Object.assign(context, { globalAlpha: isRising ? 0.6 : 0.35, lineWidth: 2 });
      context.beginPath();
      for (let left = x - height; left < x + width; left += STRIPE_SPACING) {
        context.moveTo(left, isRising ? y + height + 1 : y - 1);
        context.lineTo(left + height, isRising ? y - 1 : y + height + 1);
      }
    } else if (style.hasDashedEdge) {
      context.strokeStyle = colors.surface;
      context.setLineDash([3, 3]);
      context.beginPath();
      context.moveTo(x, y + height - 1.5);
      context.lineTo(x + width, y + height - 1.5);
    }
    context.stroke();
  }
  context.restore();
}

const isWithinWidth = (context, text, maxWidth) => context.measureText(text).width <= maxWidth;

/**
 * Draw `text`, with an ellipsis in the middle if it exceeds `maxWidth`: model names often differ only at their end. Draw
 * nothing if too little of it would remain.
 */
function drawTruncatedText(context, text, x, y, maxWidth) {
  if (!isWithinWidth(context, text, maxWidth)) {
    if (maxWidth < MIN_TRUNCATED_TEXT_WIDTH) return;
    const characters = [...text];
    let halfLength = Math.floor((characters.length * maxWidth) / context.measureText(text).width / 2);
    do text = characters.toSpliced(halfLength, characters.length - 2 * halfLength, "…").join("");
    while (halfLength-- > 0 && !isWithinWidth(context, text, maxWidth));
  }
  context.fillText(text, x, y);
}

/** Draw `text` on one line, or on two if it exceeds `maxWidth` and `height` allows. */
function drawWrappedText(context, text, x, y, maxWidth, height) {
  const words = text.split(" ", 40);
  let wordCount = 0; // on the first line
  while (wordCount < words.length && isWithinWidth(context, words.slice(0, wordCount + 1).join(" "), maxWidth)) {
    wordCount++;
  }
  if (wordCount === words.length || height < BAR_HEIGHT || maxWidth < MIN_TRUNCATED_TEXT_WIDTH) {
    drawTruncatedText(context, text, x, y, maxWidth);
  } else {
    drawTruncatedText(context, words.slice(0, wordCount).join(" "), x, y - 6, maxWidth);
    drawTruncatedText(context, words.slice(wordCount).join(" "), x, y + 6, maxWidth);
  }
}

function drawGrid(context, colors, width, height) {
  Object.assign(context, { fillStyle: colors.border, globalAlpha: 0.6 });
  for (let index = 0; index <= GRID_INTERVAL_COUNT; index++) {
    context.fillRect(Math.round((index * (width - 1)) / GRID_INTERVAL_COUNT), 0, 1, height);
  }
  context.globalAlpha = 1;
}

/** Clamp `x` near the left edge by a whole number of stripes, so that the stripes still scroll with their span. */
const clampLeftEdge = (x) => (x < -5 * STRIPE_SPACING ? (x % STRIPE_SPACING) - 4 * STRIPE_SPACING : x);

export function drawLegendSwatch(canvas, activity) {
  const { context, width, height, colors } = prepareCanvas(canvas);
  drawBar(context, colors, activity, 0, 0, width, height);
}

export function drawLane(canvas, allSpans, startS, endS, selectedSpan) {
  const { context, width, height, colors } = prepareCanvas(canvas);
  const getX = (timeS) => ((Math.min(timeS, endS) - startS) / (endS - startS)) * width;
  drawGrid(context, colors, width, height);

  const spans = allSpans.filter((span) => span.endS > startS);
  const replicaSpans = spans.filter((span) => span.track !== QUEUE_TRACK);
  const rowCount = replicaSpans.reduce((count, span) => Math.max(count, span.row + 1), 1);
  const rowsHeight = rowCount > 1 ? BAR_HEIGHT + 8 : BAR_HEIGHT;
  const top = Math.round((height - rowsHeight) / 2) - 2;
  for (const span of spans) {
    const isQueue = span.track === QUEUE_TRACK;
    const [y, barHeight] = isQueue
      ? [top + rowsHeight + 3, THIN_BAR_HEIGHT]
      : [top + (span.row * rowsHeight) / rowCount, rowsHeight / rowCount - (rowCount > 1)];
    const x = clampLeftEdge(getX(span.startS));
    const right = getX(span.endS);
    const barWidth = right - x > 4 ? right - x - 1 : Math.max(right - x, span.activity === "busy" ? 1.5 : 0.5);
    drawBar(context, colors, span.activity, x, y, barWidth, barHeight);
    if (span === selectedSpan) {
      Object.assign(context, { strokeStyle: colors.text, lineWidth: 1.5 });
      context.beginPath();
      context.roundRect(x - 1, y - 1, barWidth + 2, barHeight + 2, 5);
      context.stroke();
    }
    if (isQueue || barHeight < 12) continue;

    const [textX, textY] = [Math.max(x, 0) + TEXT_PADDING, y + barHeight / 2];
    const maxWidth = right - textX - TEXT_PADDING;
    const style = ACTIVITY_STYLES[span.activity];
    context.fillStyle = style.opacity === 1 ? colors["text-on-model-color"] : colors.muted;
    if (span.activity === "freeing" && span.endS < endS) {
      // The reason for an unload is drawn in the gap that follows it.
      const nextSpan = replicaSpans.find((other) => other.row === span.row && other.startS >= span.endS);
      const gapWidth = getX(nextSpan?.startS ?? endS) - right;
      drawWrappedText(context, span.reason, right + TEXT_PADDING, textY, gapWidth - 2 * TEXT_PADDING, barHeight);
    } else if (span.activity === "parked") {
      drawTruncatedText(context, `parked: ${span.reason}`, textX, textY - 2, maxWidth);
    } else if (span.activity === "reserved" || span.activity === "paused") {
      drawTruncatedText(context, span.reason, textX, textY, maxWidth);
    } else if (!style.stripeSlope && right - textX > 30) {
      const labels = [`${span.activity} ${formatDuration(Math.min(span.endS, endS) - span.startS)}`, span.activity];
      context.fillText(labels.find((label) => isWithinWidth(context, label, maxWidth)) ?? "", textX, textY);
    }
  }
}
