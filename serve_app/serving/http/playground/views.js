// How each kind of result is drawn. Whatever the server sends is only ever added as text.

const $ = (selector, within = document) => within.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Names with their scores, the best first. Scores outside 0 to 1 are drawn against each other.
function bars(pairs) {
  const scores = pairs.map(([, score]) => score);
  const least = Math.min(0, ...scores);
  const most = Math.max(1, ...scores);
  return pairs.toSorted(([, a], [, b]) => b - a).map(([name, score]) => {
    const line = make("span", { className: "bar" }, `${name}: ${score.toFixed(4)}\n`);
    line.style.setProperty("--share", `${100 * (score - least) / (most - least)}%`);
    return line;
  });
}

// The text with its spans marked. Their offsets count code points, as Python does.
function marked(text, spans) {
  const characters = [...text];
  const parts = [];
  let end = 0;
  for (const span of spans.toSorted((a, b) => a.start - b.start)) {
    if (span.start < end || span.start === span.end) continue;
    const mark = make("mark", {}, characters.slice(span.start, span.end).join(""));
    if (span.label) mark.dataset.label = span.label;
    parts.push(characters.slice(end, span.start).join(""), mark);
    end = span.end;
  }
  return make("span", { className: "marked" }, ...parts, characters.slice(end).join(""), "\n");
}

// Lines that each begin with a quiet heading, such as a time or a rank.
function headed(lines) {
  return lines.flatMap(([heading, text]) => [make("span", { className: "quiet" }, `${heading} `), `${text}\n`]);
}

function clock(seconds) {
  return `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, "0")}`;
}
