// How the server is called.

// Relative to this page, so that a route prefix carries over.
const address = (route) => new URL(route, location.href).href;
const UNREACHABLE = "The server cannot be reached. It may have stopped, or be starting again.";
const LOST = "The connection was lost before the answer ended. The server may have stopped.";

async function call(route, key, options = {}) {
  // A browser refuses to send such a header, as if the server were away.
  if (/[^ -~]/.test(key)) throw keyError(key);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(address(route), { ...options, headers }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (reply.ok) return reply;
  if (reply.status === 401) throw keyError(key);
  const body = await reply.json().catch(() => ({}));
  throw new Error(body.error?.message ?? body.error ?? `The server answered ${reply.status}.`);
}

function keyError(key) {
  const error = new Error(key ? "That API key is wrong." : "This server needs its API key.");
  return Object.assign(error, { needsKey: true });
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
