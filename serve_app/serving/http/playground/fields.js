// The form's fields: which of them apply, what they hold, and keeping that across reloads.

const FILTER_ABOVE = 8;
const tasks = new Map();
let images = [];

const chosen = () => all("#models input:checked").map((box) => box.value);
const taskOf = (name) => tasks.get(name) ?? tasks.get("base");
const isShown = (element) => !element.closest("[hidden]");

function readForm() {
  const fields = all("#prompts textarea");
  const inputs = fields.length > 1 ? Object.fromEntries(fields.map((f) => [f.name, f.value])) : fields[0].value;
  const filled = all("#numbers input[name]").filter((input) => input.value !== "");
  const [recording] = $("#recording").files;
  if (isShown($("#recording")) && !recording) throw new Error("Choose a recording.");
  // One seed for all the answers, so that they differ only by their adapters.
  const [random] = crypto.getRandomValues(new Uint32Array(1));
  return {
    key: $("#key").value.trim(),
    inputs,
    images,
    recording,
    context: $("#documents").value,
    documents: $("#documents").value.split("\n").filter((line) => line.trim()),
    labels: $("#labels").value.trim(),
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

function showWhatApplies() {
  const wanted = new Set(chosen().map(taskOf));
  if (!wanted.size) wanted.add(taskOf("base"));
  const generates = wanted.has("generate");
  const hears = wanted.has("transcribe");
  $("#prompts").hidden = $("#numbers").hidden = hears;
  for (const field of all("#prompts textarea")) field.disabled = hears;
  $("#recording-option").hidden = !hears;
  $("#labels-option").hidden = !wanted.has("classify");
  $("#documents-option").hidden = !["rerank", "embed", "extract"].some((task) => wanted.has(task));
  $("#documents-name").textContent = wanted.has("extract") ? "Documents that hold the answer" : "Documents to rank, one on each line";
  $("#truncate-name").textContent = generates && !$("#ask").dataset.keepsStart ? "Keep last tokens" : "Keep first tokens";
  $("#go").textContent = generates ? "Generate" : "Send";
  for (const element of all(".sampling")) element.hidden = !generates;
  $("#seed").disabled = $("#temperature").valueAsNumber === 0;
  $("#no-seed").hidden = !(generates && $("#seed").disabled);
  $("#tool-option").hidden = !(generates && $("#chat").checked);
  showSliders();
}

// Of many adapters, only those that are chosen, or that have a weight.
function showSliders() {
  const sliders = all("#sliders input");
  for (const slider of sliders) {
    const isWanted = sliders.length <= FILTER_ABOVE || chosen().includes(slider.name) || slider.valueAsNumber;
    slider.parentElement.hidden = !(isWanted && taskOf(slider.name) === "generate");
    $("output", slider.parentElement).value = slider.value;
  }
  $("#blend-option").hidden = sliders.every((slider) => slider.parentElement.hidden);
}

function makeSlider(name) {
  const slider = make("input", { type: "range", name, min: -1, max: 2, step: 0.05, value: 0, ariaLabel: `Weight of ${name}` });
  return make("div", { className: "field" }, make("span", {}, `Weight of ${name}: `, make("output", {})), slider);
}

function showModels(info) {
  tasks.clear();
  tasks.set("base", info.base_task);
  for (const { name, task } of info.adapters) tasks.set(name, task);
  const adapters = [...new Set([...info.adapter_names, ...Object.keys(info.aliases)])];
  const names = info.base_model ? ["base", ...adapters] : adapters;
  $("#models").replaceChildren(...names.map((value, index) =>
    make("label", {}, make("input", { type: "checkbox", value, checked: index < 3 }), ` ${value}`)));
  $("#sliders").replaceChildren(...adapters.map(makeSlider));
  $("#filter").hidden = names.length <= FILTER_ABOVE;
}

function filterModels() {
  const wanted = $("#filter").value.trim().toLowerCase();
  for (const box of all("#models input")) {
    box.parentElement.hidden = !box.checked && !box.value.toLowerCase().includes(wanted);
  }
}

function showPrompts(names) {
  const isSingle = names.length === 1;
  $("#prompts").replaceChildren(...names.map((name) => {
    const field = make("textarea", { name, rows: 3, required: isSingle });
    return make("label", { className: "field" }, isSingle ? "Prompt" : name, field);
  }));
}

async function addImages() {
  const asUrl = (file) => new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
  $("#problem").textContent = "";
  for (const file of [...$("#images").files]) {
    try {
      (await createImageBitmap(file)).close();
      images = [...images, { name: file.name, url: await asUrl(file) }];
    } catch {
      $("#problem").textContent = `${file.name} is no image that this browser can read.`;
    }
  }
  $("#images").value = "";
  showImages();
}

function showImages() {
  $("#previews").replaceChildren(...images.map((image) => {
    const remove = make("button", { type: "button", ariaLabel: `Remove ${image.name}` }, "Remove");
    remove.addEventListener("click", () => {
      images = images.filter((each) => each !== image);
      showImages();
    });
    return make("span", { className: "row" }, make("img", { src: image.url, alt: "A chosen image" }), remove);
  }));
}

// What is entered lasts as long as the tab does, for each base. The API key is never kept.
const keptFields = () => all("#ask :is(textarea, input:not([type=file], [type=search]))");
const storageKey = (field) => (
  [location.pathname, $("#base").value, field.type, field.id || field.name || field.value].join(" "));
const heldIn = (field) => (field.type === "checkbox" ? "checked" : "value");

function keep({ target: field }) {
  if (keptFields().includes(field)) sessionStorage.setItem(storageKey(field), JSON.stringify(field[heldIn(field)]));
}

function restore() {
  for (const field of keptFields()) {
    const kept = sessionStorage.getItem(storageKey(field));
    if (kept !== null) field[heldIn(field)] = JSON.parse(kept);
  }
}
