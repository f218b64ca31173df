// One card for each answer.

const $ = (selector, within = document) => within.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function addCard(name) {
  const card = $("#answer").content.firstElementChild.cloneNode(true);
  $("h2", card).textContent = name;
  $(".stats", card).textContent = "Waiting…";
  $(".copy", card).addEventListener("click", () => copy(card));
  $("#answers").append(card);
  return card;
}

function show(card, { text, reasoning, calls, finish }) {
  if (text) $(".text", card).append(text);
  if (reasoning) {
    $(".reasoning", card).hidden = false;
    $(".reasoning p", card).append(reasoning);
  }
  for (const { function: call } of calls ?? []) {
    $(".calls", card).append(make("pre", {}, `${call.name}(${call.arguments})`));
  }
  if (text || calls?.length) $(".copy", card).hidden = false;
  $(".cut", card).hidden = finish !== "length";
}

async function copy(card) {
  const button = $(".copy", card);
  const parts = [...card.querySelectorAll(".text, .calls pre")].map((each) => each.textContent);
  try {
    await navigator.clipboard.writeText(parts.filter(Boolean).join("\n"));
    button.textContent = "Copied";
  } catch {  // browsers offer the clipboard only over HTTPS and on localhost
    getSelection().selectAllChildren($(".body", card));
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => { button.textContent = "Copy"; }, 2000);
}

function showCurl(card, route, body, hasKey) {
  const key = hasKey ? ' -H "Authorization: Bearer $PEFT_SERVE_API_KEY"' : "";
  const short = body.replaceAll(/("url":"data:[^,"]*,)[^"]*/g, "$1…");
  $(".curl", card).textContent = `curl ${quoted(address(route))}${key} -d ${quoted(short)}`;
}

// `who` holds the keys that name a model or a blend. Returns the error, if there was one.
async function fill(card, kind, who, question, signal) {
  const seed = kind.streamed ? question.seed : null;
  const values = { ...who, ...kind.body(question), truncate: question.truncate };
  if (kind.streamed) Object.assign(values, question.parameters);
  showCurl(card, kind.route, json(values, seed), Boolean(question.key));
  $(".error", card).textContent = "";

  const sent = performance.now();
  const facts = seed === null ? [] : [`seed ${seed}`];
  let speed = [];
  let failure;
  const showStats = () => { $(".stats", card).textContent = [...speed, ...facts].join(" · "); };
  try {
    const body = json({ ...values, ...kind.streamed }, seed);
    const reply = await call(kind.route, question.key, { method: "POST", body, signal });
    facts.push(...versionOf(reply, who.model));
    if (kind.streamed) {
      await stream(card, kind, reply, sent, (measured) => { speed = measured; showStats(); });
    } else {
      show(card, { text: kind.text(await reply.json(), question) });
    }
  } catch (error) {
    if (signal.aborted) facts.push("stopped");
    else failure = error;
  }
  const advice = "fill in “Keep last tokens”";
  if (failure) $(".error", card).textContent = failure.message.replace("set `truncate`", advice);
  showStats();
  return failure;
}

function versionOf(reply, name) {
  if (!reply.headers.has("x-adapter")) return [];  // the first token took too long for headers
  const adapter = decodeURIComponent(reply.headers.get("x-adapter"));
  const isOther = name && adapter !== name && name !== "base";
  return [`${isOther ? `${adapter}, ` : ""}version ${reply.headers.get("x-adapter-version")}`];
}

async function stream(card, kind, reply, sent, report) {
  let first;
  let count = 0;
  let hasEnded = false;
  for await (const event of events(reply)) {
    if (event.error) throw new Error(event.error.message ?? event.error);
    const now = performance.now();
    const piece = kind.read(event);
    first ??= now;
    count += 1;
    hasEnded = Boolean(piece.finish);
    show(card, piece);
    const speed = [`first token ${Math.round(first - sent)} ms`, `${count} tokens`];
    if (now - first > 5) speed.push(`${((count - 1) * 1000 / (now - first)).toFixed(1)} tokens/s`);
    report(speed);
  }
  if (!hasEnded) throw new Error(LOST);
}
