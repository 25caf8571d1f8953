"use strict";

const page = JSON.parse(document.getElementById("data").textContent);
const MARKS = { pass: "✓", mismatch: "✕", unverified: "?" };
const LEVELS = [
  { upTo: 0.25, name: "low", mark: "·", words: "up to a quarter" },
  { upTo: 0.6, name: "middle", mark: "○", words: "up to 60%" },
  { upTo: 1, name: "high", mark: "●", words: "up to the limit" },
  { upTo: Infinity, name: "over", mark: "✕", words: "over it" },
];
// Only this much of the map is in the document at once, so any workload draws at the same speed.
const WINDOW = { requests: 24, steps: 56 };

// Children are appended as nodes or as text, never parsed.
function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else made.setAttribute(name, value);
  }
  for (const child of children.flat()) made.append(child);
  return made;
}

function fill(id, ...children) {
  document.getElementById(id).replaceChildren(...children.flat());
}

// JSON has no infinity, so it arrives as text.
function number(value) {
  return { inf: Infinity, "-inf": -Infinity, nan: NaN }[value] ?? value;
}

function inWords(ratio) {
  if (ratio <= 1) return `${Math.round(100 * ratio)}% of the limit`;
  return Number.isFinite(ratio) ? `${ratio} times the limit` : "differs outright";
}

function table(heading, rows, caption) {
  const head = heading ? [element("tr", {}, heading.map((cell) => element("th", { scope: "col" }, cell)))] : [];
  const body = rows.map(([first, ...rest]) =>
    element("tr", {}, element("th", { scope: "row" }, first), rest.map((cell) => element("td", {}, cell))));
  const title = caption ? [element("caption", {}, caption)] : [];
  return element("div", { class: "scrolls" },
    element("table", {}, title, element("thead", {}, head), element("tbody", {}, body)));
}

function showMatrix() {
  const columns = [...new Set(page.checks.map((check) => check.column))];
  const buttons = page.checks.map((check, index) => element("button", {
    class: check.ok ? "pass" : check.verdict === "unverified" ? "unverified" : "mismatch",
    onclick: () => choose(index),
  }, `${check.ok ? MARKS.pass : MARKS[check.verdict === "pass" ? "mismatch" : check.verdict]} ${check.status}`));
  const rows = [...new Set(page.checks.map((check) => check.row))].map((row) => [row, ...columns.map((column) =>
    buttons.filter((_, index) => page.checks[index].row === row && page.checks[index].column === column))]);

  function choose(chosen) {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
    showCheck(page.checks[chosen]);
  }

  fill("matrix", element("h2", {}, "Verdicts"), table(["model", ...columns], rows));
  if (page.checks.length) choose(Math.max(0, page.checks.findIndex((check) => !check.ok)));
}

function showCheck(check) {
  const { reached, missed } = check.coverage;
  const coverage = [
    ...missed.map((name) => element("li", { class: "unverified" }, `✕ not reached: ${name}`)),
    ...reached.map((name) => element("li", {}, `✓ ${name}`)),
  ];
  const evidence = Object.entries(check.evidence).flatMap(([part, counts]) =>
    Object.entries(counts).map(([name, value], index) =>
      [index ? "" : part, name.replaceAll("_", " "), typeof value === "object" ? JSON.stringify(value) : `${value}`]));
  fill("check",
    check.cause.map((line) => element("p", { class: "mismatch" }, line)),
    check.steps ? [element("h2", {}, "Error over limit, by request and step"), ...heatMap(check)] : [],
    element("h2", {}, "Result"), element("pre", {}, check.text),
    evidence.length ? [element("h2", {}, "Evidence"), table(["part", "what", "count"], evidence)] : [],
    coverage.length ? [element("h2", {}, "Coverage"), element("ul", {}, coverage)] : []);
}

function heatMap(check) {
  const ratios = check.steps.ratios;
  const failing = [];
  ratios.forEach((row, request) => row.forEach((ratio, step) => number(ratio) <= 1 || failing.push([request, step])));
  const map = element("table", {
    class: "map", role: "grid", tabindex: 0, "aria-label": "Error over limit, by request and step", onkeydown: press,
  });
  const panel = element("div", { class: "panel", id: "step", "aria-live": "polite" });
  let [request, step] = [0, 0];

  function select(toRequest, toStep) {
    request = Math.max(0, Math.min(toRequest, ratios.length - 1));
    step = Math.max(0, Math.min(toStep, ratios[request].length - 1));
    draw();
    panel.replaceChildren(...stepDetails(check, request, step));
  }

  function jump(direction) {
    const beyond = ([r, s]) => direction * (r - request || s - step) > 0;
    const next = direction > 0 ? failing.find(beyond) ?? failing[0] : failing.findLast(beyond) ?? failing.at(-1);
    if (next) select(...next);
  }

  function press(event) {
    const moves = {
      ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0],
      PageUp: [-WINDOW.requests, 0], PageDown: [WINDOW.requests, 0], Home: [0, -Infinity], End: [0, Infinity],
    };
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in moves) select(request + moves[event.key][0], step + moves[event.key][1]);
    else if (event.key === "n" || event.key === "p") jump(event.key === "n" ? 1 : -1);
    else return;
    event.preventDefault();
  }

  function draw() {
    const top = request - (request % WINDOW.requests), left = step - (step % WINDOW.steps);
    const rows = ratios.slice(top, top + WINDOW.requests).map((row) => row.slice(left, left + WINDOW.steps));
    const steps = Array.from({ length: Math.max(...rows.map((row) => row.length)) }, (_, index) => left + index);
    const heading = steps.map((s) => element("th", { scope: "col" }, s % 4 ? "" : `${s}`));
    map.replaceChildren(
      element("thead", {}, element("tr", {}, element("th", {}), heading)),
      element("tbody", {}, rows.map((row, r) => element("tr", {},
        element("th", { scope: "row" }, `${top + r}`), row.map((ratio, s) => cell(number(ratio), top + r, left + s))))));
    map.setAttribute("aria-activedescendant", `cell-${request}-${step}`);
  }

  function cell(ratio, r, s) {
    const level = LEVELS.find(({ upTo }) => ratio <= upTo) ?? LEVELS.at(-1);
    return element("td", {
      id: `cell-${r}-${s}`, class: level.name, "aria-selected": r === request && s === step,
      "aria-label": `request ${r}, step ${s}: ${inWords(ratio)}`, onclick: () => select(r, s),
    }, level.mark);
  }

  function button(label, useful, onclick) {
    return [element("button", { onclick, ...(useful ? {} : { disabled: "" }) }, label), " "];
  }

  const longest = ratios.reduce((most, row) => Math.max(most, row.length), 0);
  const paging = (label, requests, steps) => button(label, true, () => select(request + requests, step + steps));
  const controls = element("p", {},
    button("Previous difference (p)", failing.length, () => jump(-1)),
    button("Next difference (n)", failing.length, () => jump(1)),
    ratios.length > WINDOW.requests ?
      [...paging("Earlier requests", -WINDOW.requests, 0), ...paging("Later requests", WINDOW.requests, 0)] : [],
    longest > WINDOW.steps ? [...paging("Earlier steps", 0, -WINDOW.steps), ...paging("Later steps", 0, WINDOW.steps)] : []);
  const legend = element("p", { class: "quiet" },
    "Requests down, steps across; arrow keys move.",
    LEVELS.flatMap((level) => [element("span", { class: `key ${level.name}` }, level.mark), level.words]));
  const [first] = check.findings;
  select(...(failing.find(([r, s]) => r === first?.request && s === first?.step) ?? failing[0] ?? [0, 0]));
  return [controls, legend, element("div", { class: "beside" }, element("div", { class: "scrolls" }, map), panel)];
}

function stepDetails(check, request, step) {
  const { ratios, tokens, texts, prompts } = check.steps;
  const here = (item) => item.request === request && item.step === step;
  const ratio = ratios[request][step];
  const place = `Request ${request}, ${step ? `decode step ${step}` : "prefill"}`;
  const spell = (id) => element("bdi", { class: "text" }, id in texts ? JSON.stringify(texts[id]) : `token ${id}`);
  const side = (name, top) => table(["token", "log-probability", ""], [
    ...top.ids.map((id, rank) => [spell(id), `${number(top.logprobs[rank])}`, id === top.emitted ? "emitted" : ""]),
    ...(top.ids.includes(top.emitted) ? [] : [[spell(top.emitted), "", "emitted"]]),
  ], name);
  const kept = tokens.find(here);
  // A finding is shown in the words of every other report.
  const finding = check.findings.find(here);
  const lines = finding ? [finding.message, finding.size].filter(Boolean) : [];
  return [
    element("strong", {}, finding?.place || `${place}: ${ratio === undefined ? "not compared" : inWords(number(ratio))}`),
    ...lines.map((line) => element("p", { class: "mismatch" }, line)),
    ...(request in prompts ? [
      element("p", { class: "quiet" }, "Prompt"),
      element("p", { class: "text", id: "prompt", dir: "auto" }, prompts[request]),
    ] : []),
    kept ? element("div", { class: "beside" }, side("Reference", kept.reference), side("Candidate", kept.candidate)) :
      element("p", { class: "quiet" }, `A result keeps top tokens for its ${tokens.length} worst steps only.`),
  ];
}

function showLayers() {
  const layers = page.layers.map((layer) => ({ ...layer, error: number(layer.error) }));
  if (!layers.length) return;
  const lowest = Math.min(...layers.map((layer) => layer.noise)) / 10;
  const highest = 3 * Math.max(...layers.flatMap((layer) => [layer.limit, layer.error]).filter(Number.isFinite));
  const along = (value) => `${100 * Math.max(0, Math.min(1, Math.log(value / lowest) / Math.log(highest / lowest)))}%`;
  const rows = layers.map(({ name, error, limit }) => [
    name,
    element("div", { class: "axis", "aria-hidden": true },
      element("span", { class: "band", style: `width: ${along(limit)}` }),
      element("span", { class: `mark ${error > limit ? "mismatch" : ""}`, style: `left: ${along(error)}` },
        error > limit ? "✕" : "●")),
    error.toPrecision(2), limit.toPrecision(2), error > limit ? "out of the noise" : "within it",
  ]);
  fill("layers", element("h2", {}, "Error by layer"),
    table(["layer", "the noise band and the error, on a log scale", "error", "band ends", ""], rows));
}

document.title = `graphparity: ${page.title}`;
fill("title", page.title);
fill("notes", page.notes.map((note) => element("p", {}, note)));
fill("tables", page.tables.flatMap(({ caption, rows, has_heading }) =>
  [element("h2", {}, caption), has_heading ? table(rows[0], rows.slice(1)) : table(null, rows)]));
showLayers();
showMatrix();
