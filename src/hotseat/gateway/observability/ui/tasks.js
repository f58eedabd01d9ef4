// The playground's request for each kind of model. A task reads `fields`, sends one request with `options`, and writes
// the result to `reply`, which is a `Reply`.

import { GatewayError, fetchJson, streamEvents } from "./api.js";

const EMBEDDING_PREVIEW_LENGTH = 6;
const LOADING_STATE_EVENT_ID = "loading"; // the gateway's own events, with `sendLoadingState`

const splitLines = (text) => text.split("\n").filter((line) => line.trim());
const parseOptionalNumber = (text) => (text === "" ? undefined : Number(text));

async function runChat(fields, options, reply, history) {
  const message = { role: "user", content: fields.message };
  const json = {
    model: fields.model,
    messages: [...(fields.system.trim() ? [{ role: "system", content: fields.system }] : []), ...history, message],
    temperature: parseOptionalNumber(fields.temperature),
    max_tokens: parseOptionalNumber(fields.maxTokens),
    stream: true,
    stream_options: { include_usage: true },
  };
  try {
    for await (const event of streamEvents("v1/chat/completions", { ...options, json })) {
      const { delta, finish_reason: finishReason } = event.choices?.[0] ?? {};
      if (event.id === LOADING_STATE_EVENT_ID) continue;
      reply.appendDelta(delta?.content ?? "", delta?.reasoning_content ?? delta?.reasoning ?? "");
      if (finishReason === "length") reply.note = "token limit reached";
    }
  } finally {
    // Chat templates require alternating roles, so a message without an answer is omitted.
    if (reply.text) history.push(message, { role: "assistant", content: reply.text });
  }
}

const computeDotProduct = (left, right) => left.reduce((sum, value, index) => sum + value * right[index], 0);
const computeCosineSimilarity = (left, right) =>
  computeDotProduct(left, right) / Math.sqrt(computeDotProduct(left, left) * computeDotProduct(right, right));

async function runEmbedding(fields, options, reply) {
  const input = splitLines(fields.texts);
  const { data } = await fetchJson("v1/embeddings", { ...options, json: { model: fields.model, input } });
  if (!data?.length) throw new GatewayError("The response has no embeddings.");
  const rows = data.toSorted((left, right) => left.index - right.index);
  reply.note = `${rows[0].embedding.length} dimensions`;
  reply.showScores("Cosine similarity to the first text", rows.map(({ embedding }, index) => ({
    score: computeCosineSimilarity(embedding, rows[0].embedding),
    text: input[index],
    detail: `[${embedding.slice(0, EMBEDDING_PREVIEW_LENGTH).map((value) => value.toFixed(4)).join(", ")}, …]`,
  })));
}

async function runReranking(fields, options, reply) {
  const documents = splitLines(fields.documents);
  const json = { model: fields.model, query: fields.query, documents };
  const { results } = await fetchJson("v1/rerank", { ...options, json });
  if (!results) throw new GatewayError("The response has no ranking.");
  const rows = results.map(({ index, relevance_score: score }) => ({ score, text: documents[index] }));
  reply.showScores("Relevance to the query", rows.sort((left, right) => right.score - left.score));
}

async function runTranscription(fields, options, reply) {
  const body = new FormData();
  body.set("model", fields.model);
  body.set("file", fields.audio);
  const { text } = await fetchJson("v1/audio/transcriptions", { ...options, body });
  if (typeof text !== "string") throw new GatewayError("The response has no transcript.");
  reply.appendDelta(text.trim(), "");
  if (!reply.text) reply.note = "no speech was recognized";
}

/** By the gateway's name for each kind of model. */
export const TASKS = {
  chat: { run: runChat, describeInput: (fields) => fields.message },
  embedding: { run: runEmbedding, describeInput: (fields) => fields.texts },
  reranking: { run: runReranking, describeInput: (fields) => fields.query },
  "speech-to-text": { run: runTranscription, describeInput: (fields) => fields.audio.name },
};
