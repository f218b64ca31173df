// The form, and what happens when it is sent.

// A browser opens six connections to a server, and a seventh request's time would count its wait.
const AT_ONCE = 6;
const FILTER_ABOVE = 8;
const tasks = new Map();
let running = null;
let images = [];

const chosen = () => all("#models input:checked").map((box) => box.value);

function readForm() {
  const fields = all("#prompts textarea");
  const inputs = fields.length > 1 ? Object.fromEntries(fields.map((f) => [f.name, f.value])) : fields[0].value;
  const filled = all("#numbers input[name]").filter((input) => input.value !== "");
  // One seed for all the answers, so that they differ only by their adapters.
  const [random] = crypto.getRandomValues(new Uint32Array(1));
  return {
    key: $("#key").value.trim(),
    inputs,
    images,
    documents: $("#documents").value.split("\n").filter((line) => line.trim()),
    asChat: $("#chat").checked,
    parameters: Object.fromEntries(filled.map((input) => [input.name, Number(input.value)])),
    truncate: Number($("#truncate").value) || undefined,
    seed: $("#seed").disabled ? null : BigInt($("#seed").value.trim() || random),
    tools: readTools(),
  };
}

function readTools() {
  const text = $("#chat").checked && $("#tools").value.trim();
  try {
    return text ? JSON.parse(text) : undefined;
  } catch (error) {
    throw new Error(`The tools are not valid JSON. ${error.message}`);
  }
}

// For each card, its title and the keys that say who answers.
function readAnswerers() {
  const answerers = chosen().map((model) => [model, { model }]);
  const weights = all("#sliders input").map((slider) => [slider.name, Number(slider.value)]);
  const blended = weights.filter(([, weight]) => weight);
  const title = blended.map(([name, weight]) => `${weight} ${name}`).join(" + ");
  if (title) answerers.push([title, { adapters: Object.fromEntries(blended) }]);
  if (!answerers.length) throw new Error("Choose the base or an adapter.");
  return answerers;
}

async function answer(card, who, question, signal) {
  const ask = (kind) => fill(card, kind, who, question, signal);
  let failure = await ask(kindFor(tasks.get(who.model), question));
  const task = who.model && taskIn(failure?.message);
  if (task) {
    tasks.set(who.model, task);
    showWhatApplies();
    failure = await ask(kindFor(task, question));
  } else if (/has no chat template/.test(failure?.message) && !question.images.length) {
    failure = await ask(TEXT);
  }
  if (failure?.needsKey) askForKey();
}

function setRunning(controller) {
  running = controller;
  const [next, last] = controller ? [$("#stop"), $("#go")] : [$("#go"), $("#stop")];
  next.disabled = false;
  if (document.activeElement === last) next.focus({ preventScroll: true });
  last.disabled = true;
  $("#answers").ariaBusy = String(Boolean(controller));
}

async function send() {
  if (running) return;
  let question;
  let answerers;
  try {
    question = readForm();
    answerers = readAnswerers();
  } catch (error) {
    $("#problem").textContent = error.message;
    return;
  }
  $("#problem").textContent = "";
  $("#answers").replaceChildren();
  setRunning(new AbortController());
  const waiting = answerers.map(([title, who]) => [addCard(title), who]);
  scrollToAnswers();
  async function work() {
    while (waiting.length) await answer(...waiting.shift(), question, running.signal);
  }
  await Promise.all(Array.from({ length: AT_ONCE }, work));
  setRunning(null);
}

// On a phone the form fills the screen. The height lets the answers scroll to its top.
function scrollToAnswers() {
  const answers = $("#answers");
  answers.style.minHeight = "";
  if (answers.getBoundingClientRect().bottom <= innerHeight - $("#bar").offsetHeight) return;
  answers.style.minHeight = "90vh";
  answers.scrollIntoView();
}

function showWhatApplies() {
  const wanted = new Set(chosen().map((name) => tasks.get(name) ?? "generate"));
  const generates = wanted.has("generate") || !wanted.size;
  $("#documents-option").hidden = !(wanted.has("rerank") || wanted.has("embed"));
  $("#go").textContent = generates ? "Generate" : "Send";
  for (const element of all(".sampling")) element.hidden = !generates;
  $("#seed").disabled = $("#temperature").valueAsNumber === 0;
  $("#no-seed").hidden = !(generates && $("#seed").disabled);
  $("#tool-option").hidden = !(generates && $("#chat").checked);
  showSliders();
}

function showSliders() {
  const names = chosen().filter((name) => name !== "base" && (tasks.get(name) ?? "generate") === "generate");
  const shown = new Map(all("#sliders label").map((label) => [$("input", label).name, label]));
  for (const [name, label] of shown) if (!names.includes(name)) label.remove();
  $("#sliders").append(...names.filter((name) => !shown.has(name)).map(makeSlider));
  $("#blend-option").hidden = !names.length;
}

function makeSlider(name) {
  const slider = make("input", { type: "range", name, min: -1, max: 2, step: 0.05, value: 0 });
  const value = make("span", {}, "0");
  slider.addEventListener("input", () => { value.textContent = slider.value; });
  return make("label", { className: "field" }, make("span", {}, `Weight of ${name}: `, value), slider);
}

// It lasts as long as the tab does.
function keepAcrossReloads(field, name) {
  const key = `${location.pathname} ${name}`;
  field.value = sessionStorage.getItem(key) ?? "";
  field.oninput = () => sessionStorage.setItem(key, field.value);
}

async function readImages() {
  const asUrl = (file) => new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
  images = await Promise.all([...$("#images").files].map(asUrl));
  $("#previews").replaceChildren(...images.map((src) => make("img", { src, alt: "A chosen image" })));
}

function filterModels() {
  const wanted = $("#filter").value.trim().toLowerCase();
  for (const box of all("#models input")) {
    box.parentElement.hidden = !box.checked && !box.value.toLowerCase().includes(wanted);
  }
}

function askForKey() {
  $("#login").hidden = false;
  $("#key").focus();
}

function showModels(info) {
  tasks.set("base", info.base_task);
  for (const { name, task } of info.adapters) tasks.set(name, task);
  const names = [...new Set(["base", ...info.adapter_names, ...Object.keys(info.aliases)])];
  $("#models").replaceChildren(...names.map((value, index) =>
    make("label", {}, make("input", { type: "checkbox", value, checked: index < 3 }), ` ${value}`)));
  $("#filter").hidden = names.length <= FILTER_ABOVE;
}

function showPrompts(names) {
  const isSingle = names.length === 1;
  $("#prompts").replaceChildren(...names.map((name) => {
    const field = make("textarea", { name, rows: 3, required: isSingle });
    keepAcrossReloads(field, `prompt ${name}`);
    return make("label", { className: "field" }, isSingle ? "Prompt" : name, field);
  }));
}

async function load() {
  let info;
  try {
    info = await (await call("info", $("#key").value.trim())).json();
  } catch (error) {
    $("#about").textContent = "";
    $("#problem").textContent = error.message;
    if (error.needsKey) askForKey();
    return;
  }
  $("#about").textContent = `${info.base_model} · ${info.engine} engine · ${info.dtype} on ${info.device}`;
  showPrompts(info.prompt_fields);
  showModels(info);
  $("#chat-option").hidden = !(info.prompt_fields.length === 1 && info.has_chat_template);
  $("#chat").checked = info.expects_chat;
  $("#image-option").hidden = !info.reads_images;
  $("#tools").disabled = !info.takes_tools;
  $("#no-tools").hidden = info.takes_tools;
  showWhatApplies();
  $("#problem").textContent = "";
  $("#login").hidden = true;
  $("#ask").hidden = false;
  $("#actions").hidden = false;
  $("textarea").focus();
}

for (const [form, action] of [["#login", load], ["#ask", send]]) {
  $(form).addEventListener("submit", (event) => { event.preventDefault(); action(); });
}
keepAcrossReloads($("#documents"), "documents");
$("#ask").addEventListener("input", showWhatApplies);
$("#filter").addEventListener("input", filterModels);
$("#images").addEventListener("change", readImages);
$("#stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !$("#ask").hidden) $("#ask").requestSubmit();
});
load();
