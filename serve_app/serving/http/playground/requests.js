// What is sent for each task, and how its reply is read.

// Relative to this page, so that a route prefix carries over.
const address = (route) => new URL(route, location.href).href;
const UNREACHABLE = "The server cannot be reached. It may have stopped, or be starting again.";
const LOST = "The connection was lost before the answer ended. The server may have stopped.";

async function call(route, key, options = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(address(route), { ...options, headers }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (reply.ok) return reply;
  if (reply.status === 401) {
    const error = new Error(key ? "That API key is wrong." : "This server needs its API key.");
    throw Object.assign(error, { needsKey: true });
  }
  const body = await reply.json().catch(() => ({}));
  throw new Error(body.error?.message ?? body.error ?? `The server answered ${reply.status}.`);
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => { throw new Error(LOST); });
  let rest = "";
  for (let read = await next(); !read.done; read = await next()) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((each) => each.startsWith("data:"))) {
      const data = block.slice("data:".length).trim();
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}

// A JavaScript number holds only 53 bits, so the seed is written as its digits.
function json(values, seed) {
  return JSON.stringify(values).slice(0, -1) + (seed === null ? "}" : `,"seed":${seed}}`);
}

function ranked(pairs) {
  const sorted = pairs.sort(([, a], [, b]) => b - a);
  return sorted.map(([name, score]) => `${name}: ${score.toFixed(4)}`).join("\n");
}

function userMessage({ inputs, images }) {
  const pictures = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...pictures, { type: "text", text: inputs }] : inputs;
  return { role: "user", content };
}

// A kind that streams has `read`, for what an event adds. Any other has `text`, for its reply.
const TEXT = {
  route: "./",
  body: ({ inputs }) => ({ inputs }),
  streamed: { stream: true, details: true },
  read: (event) => ({ text: event.token.text, finish: event.details?.finish_reason }),
};
const CHAT = {
  route: "v1/chat/completions",
  body: (question) => ({ messages: [userMessage(question)], tools: question.tools }),
  streamed: { stream: true },
  read: ({ choices: [{ delta, finish_reason }] }) => (
    { text: delta.content, reasoning: delta.reasoning, calls: delta.tool_calls, finish: finish_reason }),
};
const LABELS = {
  route: "classify",
  body: (question) => (question.images.length ? { messages: [userMessage(question)] } : { input: question.inputs }),
  text: ({ data: [{ labels, probs }] }) => ranked(labels.map((label, index) => [label, probs[index]])),
};
const LABELS_OF_FIELDS = {
  route: "./",
  body: TEXT.body,
  text: ([scores]) => ranked(scores.map(({ label, score }) => [label, score])),
};
const ENTITIES = {
  route: "classify",
  body: LABELS.body,
  text: ({ data: [{ entities }] }) => (
    entities.map((each) => `${each.word}: ${each.entity_group} ${each.score.toFixed(4)}`).join("\n") || "No entities."),
};
const VECTOR = {
  route: "v1/embeddings",
  body: ({ inputs }) => ({ input: inputs }),
  text: ({ data: [{ embedding }] }) => `[${embedding.map((value) => value.toFixed(4)).join(", ")}]`,
};
const SIMILARITY = {
  route: "./",
  body: ({ inputs, documents }) => ({ inputs: { source_sentence: inputs, sentences: documents } }),
  text: (scores, { documents }) => ranked(scores.map((score, index) => [documents[index], score])),
};
const RANKING = {
  route: "rerank",
  body: ({ inputs, documents }) => ({ query: inputs, documents }),
  text: ({ results }) => ranked(results.map((each) => [each.document.text, each.relevance_score])),
};

function kindFor(task, question) {
  switch (task) {
    case "classify": return typeof question.inputs === "string" ? LABELS : LABELS_OF_FIELDS;
    case "tag": return ENTITIES;
    case "embed": return question.documents.length ? SIMILARITY : VECTOR;
    case "rerank": return RANKING;
    default: return question.asChat || question.images.length ? CHAT : TEXT;
  }
}

// An adapter's task is known only once it is loaded. Until then, a refusal names it.
const TASK_NAMES = {
  tag: /(is|but) a classifier of tokens/,
  classify: /(is|but) a classifier/,
  rerank: /(is|but) a reranker/,
  embed: /(is|but) an embedding model/,
  generate: /but a model that generates/,
};
const taskIn = (refusal) => Object.keys(TASK_NAMES).find((task) => TASK_NAMES[task].test(refusal));
