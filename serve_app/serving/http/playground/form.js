// Loading the form, and what happens when it is sent.

// A browser opens six connections to a server, and a seventh request's time would count its wait.
const AT_ONCE = 6;
let running = null;

const qualified = (name) => ($("#base").value ? `${$("#base").value}:${name}` : name);

// For each card, its title and the keys that say who answers.
function readAnswerers() {
  const answerers = chosen().map((name) => [name, { model: qualified(name) }]);
  const blended = all("#sliders input").filter((slider) => slider.valueAsNumber && isShown(slider));
  const title = blended.map(({ name, value }) => `${value} ${name}`).join(" + ").replaceAll("+ -", "− ");
  const weights = blended.map((slider) => [qualified(slider.name), slider.valueAsNumber]);
  if (title) answerers.push([title, { adapters: Object.fromEntries(weights) }]);
  if (!answerers.length) throw new Error("Choose the base or an adapter.");
  return answerers;
}

async function answer(card, name, who, question, signal) {
  const ask = (kind) => fill(card, kind, who, question, signal);
  let failure = await ask(kindFor(who.model ? taskOf(name) : "generate", question));
  const task = who.model && taskIn(failure?.message);
  if (task) {
    tasks.set(name, task);
    showWhatApplies();
    failure = await ask(kindFor(task, question));
  } else if (/has no chat template/.test(failure?.message) && !question.images.length) {
    failure = await ask(TEXT);
  }
  if (failure?.needsKey) askForKey();
}

function setRunning(controller) {
  running = controller;
  // Generate keeps the focus, so that a second Enter cannot land on Stop.
  $("#go").ariaDisabled = String(Boolean(controller));
  if (!controller && document.activeElement === $("#stop")) $("#go").focus({ preventScroll: true });
  $("#stop").disabled = !controller;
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
  const waiting = answerers.map(([title, who]) => [addCard(title), title, who]);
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

function askForKey() {
  $("#login").hidden = false;
  $("#key").focus();
}

async function findBases(key) {
  const { data } = await (await call("v1/models", key)).json();
  const bases = [...new Set(data.map((card) => card.base).filter(Boolean))];
  const last = sessionStorage.getItem(location.pathname);
  $("#base").replaceChildren(...bases.map((name) => new Option(name, name, false, name === last)));
  $("#base-option").hidden = !bases.length;
}

async function load() {
  const key = $("#key").value.trim();
  let info;
  $("#ask").hidden = true;
  $("#about").textContent = "Waiting for the model…";
  try {
    if (!$("#base").value || !$("#login").hidden) await findBases(key);
    const base = $("#base").value;
    info = await (await call(base ? `info?model=${base}` : "info", key)).json();
    if (base !== $("#base").value) return;  // another was chosen while this one woke up
  } catch (error) {
    $("#about").textContent = "";
    $("#problem").textContent = error.message;
    if (error.needsKey) askForKey();
    return;
  }
  const facts = [info.base_model, `${info.engine} engine`, `${info.dtype} on ${info.device}`];
  $("#about").textContent = facts.filter(Boolean).join(" · ");
  $("#ask").reset();
  $("#ask").dataset.keepsStart = info.is_encoder_decoder || "";
  images = [];
  showImages();
  showPrompts(info.prompt_fields);
  showModels(info);
  const mayChoose = info.prompt_fields.length === 1 && info.has_chat_template && !info.text_as_chat;
  $("#chat-option").hidden = !mayChoose;
  $("#chat").checked = info.expects_chat;
  $("#image-option").hidden = !info.reads_images;
  $("#tools").disabled = !info.takes_tools;
  $("#no-tools").hidden = info.takes_tools;
  restore();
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
$("#base").addEventListener("change", () => {
  sessionStorage.setItem(location.pathname, $("#base").value);
  load();
});
$("#ask").addEventListener("input", keep);
$("#ask").addEventListener("input", showWhatApplies);
$("#filter").addEventListener("input", filterModels);
$("#images").addEventListener("change", addImages);
$("#stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !$("#ask").hidden) $("#ask").requestSubmit();
});
load();
