// What is sent for each task, and how its reply is shown.

function userMessage({ inputs, images }) {
  const pictures = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...pictures, { type: "text", text: inputs }] : inputs;
  return { role: "user", content };
}

const scored = (labels) => bars(labels.map(({ label, score }) => [label, score]));

// A kind that streams has `read`, for what an event adds. Any other has `view`, for its reply.
const TEXT = {
  route: "./",
  body: ({ inputs, parameters }) => ({ inputs, ...parameters }),
  streamed: { stream: true, details: true },
  read: (event) => ({ text: event.token.text, finish: event.details?.finish_reason }),
};
const CHAT = {
  route: "v1/chat/completions",
  body: (question) => ({ messages: [userMessage(question)], tools: question.tools, ...question.parameters }),
  streamed: { stream: true },
  read: ({ choices: [{ delta, finish_reason }] }) => (
    { text: delta.content, reasoning: delta.reasoning, calls: delta.tool_calls, finish: finish_reason }),
};
const BEAMS = {
  route: "./",
  body: (question) => ({
    inputs: question.asChat ? [userMessage(question)] : question.inputs,
    ...question.parameters,
    num_return_sequences: question.parameters.num_beams,
    details: true,
  }),
  view: (beams) => headed(beams.map((each, place) => (
    [`${place + 1}. (${each.details.score.toFixed(3)})`, each.generated_text]))),
};
const LABELS = {
  route: "classify",
  body: (question) => (question.images.length ? { messages: [userMessage(question)] } : { input: question.inputs }),
  view: ({ data: [{ labels, probs }] }) => bars(labels.map((label, index) => [label, probs[index]])),
};
const LABELS_OF_FIELDS = {
  route: "./",
  body: ({ inputs }) => ({ inputs }),
  view: ([labels]) => scored(labels),
};
const OWN_LABELS = {
  route: "./",
  body: ({ inputs, labels }) => ({ inputs, candidate_labels: labels }),
  view: scored,
};
const ENTITIES = {
  route: "classify",
  body: ({ inputs }) => ({ input: inputs, aggregation_strategy: "first" }),  // which keeps words whole
  view: ({ data: [{ entities }] }, { inputs }) => [
    marked(inputs, entities.map((each) => ({ ...each, label: each.entity_group }))),
    entities.map((each) => `${each.word}: ${each.entity_group} ${each.score.toFixed(4)}`).join("\n") || "No entities.",
  ],
};
const ANSWER = {
  route: "./",
  body: ({ inputs, context }) => ({ inputs: { question: inputs, context } }),
  view: (found, { context }) => [marked(context, [found]), ...bars([[found.answer, found.score]])],
};
const VECTOR = {
  route: "v1/embeddings",
  body: ({ inputs }) => ({ input: inputs }),
  mayCutSilently: true,
  view: ({ data: [{ embedding }] }) => headed([
    [`${counted(embedding.length, "dimension")}:`, `[${embedding.map((value) => value.toFixed(4)).join(", ")}]`]]),
};
const SIMILARITY = {
  route: "./",
  body: ({ inputs, documents }) => ({ inputs: { source_sentence: inputs, sentences: documents } }),
  view: (scores, { documents }) => bars(scores.map((score, index) => [documents[index], score])),
};
const RANKING = {
  route: "rerank",
  body: ({ inputs, documents }) => ({ query: inputs, documents }),
  view: ({ results }) => bars(results.map((each) => [each.document.text, each.relevance_score])),
};
const TRANSCRIPT = {
  route: "v1/audio/transcriptions",
  takesAFile: true,
  body: () => ({ response_format: "verbose_json" }),
  view: ({ segments, language }) => headed([
    ["Language:", language],
    ...segments.map((each) => [`${clock(each.start)}–${clock(each.end)}`, each.text.trim()]),
  ]),
};

function kindFor(task, question) {
  switch (task) {
    case "classify":
      if (question.labels) return OWN_LABELS;
      return typeof question.inputs === "string" ? LABELS : LABELS_OF_FIELDS;
    case "tag": return ENTITIES;
    case "extract": return ANSWER;
    case "embed": return question.documents.length ? SIMILARITY : VECTOR;
    case "rerank": return RANKING;
    case "transcribe": return TRANSCRIPT;
    default:
      if (question.parameters.num_beams > 1 && !question.images.length) return BEAMS;
      return question.asChat || question.images.length ? CHAT : TEXT;
  }
}

// An adapter's task is known only once it is loaded. Until then, a refusal names it.
const TASK_NAMES = {
  tag: /(is|but) a classifier of tokens/,
  classify: /(is|but) a classifier/,
  rerank: /(is|but) a reranker/,
  embed: /(is|but) an embedding model/,
  extract: /(is|but) a model that finds answers/,
  generate: /but a model that generates/,
};
const taskIn = (refusal) => Object.keys(TASK_NAMES).find((task) => TASK_NAMES[task].test(refusal));
