// One card for each answer.

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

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
  if (finish === "length") note(card, "Cut off at the length limit.");
}

function note(card, text) {
  Object.assign($(".cut", card), { hidden: false, textContent: text });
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

function showCurl(card, kind, values, seed, question) {
  const key = question.key ? ' -H "Authorization: Bearer $PEFT_SERVE_API_KEY"' : "";
  const body = json(values, seed).replaceAll(/("url":"data:[^,"]*,)[^"]*/g, "$1BASE64");
  let sent = `-d ${quoted(body)}`;
  if (kind.takesAFile) {
    const fields = Object.entries(values).map(([name, value]) => `--form-string ${quoted(`${name}=${value}`)}`);
    sent = [`-F ${quoted(`file=@${question.recording.name}`)}`, ...fields].join(" ");
  }
  const hint = question.images.length ? "# Replace each BASE64 with its image's file, in base64.\n" : "";
  $(".curl", card).textContent = `${hint}curl ${quoted(address(kind.route))}${key} ${sent}`;
}

function formOf(values, file) {
  const form = new FormData();
  for (const [name, value] of Object.entries({ ...values, file })) form.append(name, value);
  return form;
}

// An embedding model cuts a long text without a word, as sentence-transformers does.
async function noteACut(card, reply, values, key) {
  const read = Number(reply.headers.get("x-prompt-tokens"));
  const body = JSON.stringify({ model: values.model, prompt: values.input });
  const { count } = await (await call("tokenize", key, { method: "POST", body })).json();
  if (count > read) note(card, `Only the first ${read} of ${count} tokens were read.`);
}

// `who` holds the keys that name a model or a blend. Returns the error, if there was one.
async function fill(card, kind, who, question, signal) {
  const seed = kind.streamed ? question.seed : null;
  const values = { ...who, ...kind.body(question) };
  if (question.truncate && !kind.takesAFile) values.truncate = question.truncate;
  showCurl(card, kind, values, seed, question);
  $(".error", card).textContent = "";

  const sent = performance.now();
  const facts = seed === null ? [] : [`seed ${seed}`];
  let speed = [];
  let failure;
  const showStats = () => { $(".stats", card).textContent = [...speed, ...facts].join(" · "); };
  try {
    const body = kind.takesAFile ? formOf(values, question.recording) : json({ ...values, ...kind.streamed }, seed);
    const reply = await call(kind.route, question.key, { method: "POST", body, signal });
    facts.push(...versionOf(reply, who.model));
    if (kind.streamed) {
      await stream(card, kind, reply, sent, (measured) => { speed = measured; showStats(); });
    } else {
      $(".text", card).append(...kind.view(await reply.json(), question));
      $(".copy", card).hidden = false;
      if (kind.mayCutSilently) await noteACut(card, reply, values, question.key);
    }
  } catch (error) {
    if (signal.aborted) facts.push("stopped");
    else failure = error;
  }
  const advice = `fill in “${$("#truncate-name").textContent}”`;
  if (failure) $(".error", card).textContent = failure.message.replace("set `truncate`", advice);
  showStats();
  return failure;
}

function versionOf(reply, name) {
  if (!reply.headers.has("x-adapter")) return [];  // the first token took too long for headers
  const adapter = decodeURIComponent(reply.headers.get("x-adapter"));
  const isOther = name && adapter !== name && !/(^|:)base$/.test(name);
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
    const speed = [`first token ${Math.round(first - sent)} ms`, counted(count, "token")];
    if (now - first > 5) speed.push(`${((count - 1) * 1000 / (now - first)).toFixed(1)} tokens/s`);
    report(speed);
  }
  if (!hasEnded) throw new Error(LOST);
}
