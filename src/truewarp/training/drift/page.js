"use strict";
// The report's strings reach the page only as text nodes.
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const TITLES = { batch: "Alone and batched", decode: "Prefill and decode", rerun: "Alone, twice" };
// One fixed scale, so that pages can be compared: each colour with the difference that it stays below.
const SCALE = [[1e-6, "#fde68a"], [1e-4, "#fbbf4d"], [1e-3, "#f58a3c"], [1e-2, "#e04f39"], [1e-1, "#b01e55"],
               [Infinity, "#7b1fa2"]];
const names = Object.keys(TITLES).filter((name) => name in report.comparisons);
let shown = names.find((name) => report.comparisons[name].first) ?? names[0];
let chosen = { layer: 0, position: 0 };

function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...[children].flat());
  return node;
}

// Control and direction characters would be invisible, or would reorder the text around them.
function visible(text) {
  const short = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };
  return String(text).replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu,
                              (mark) => short[mark] ?? `\\u{${mark.codePointAt(0).toString(16)}}`);
}

const tokenLabel = (text) => element("bdi", visible(text).replaceAll(" ", "\u00b7"));
const tableRow = (tag, cells) => element("tr", cells.map((cell) => element(tag, visible(cell))));
const promptIndex = () => byId("prompt").selectedIndex;

function painted(tag, difference) {
  if (!difference) return element(tag, [], { className: difference === null ? "absent" : "same" });
  const node = element(tag);
  node.style.background = SCALE.find(([bound]) => difference < bound)[1];
  return node;
}

function verdict(name) {
  const { first, logprobs_differing, logprobs_compared, largest_logprob_difference } = report.comparisons[name];
  const lines = [element("strong", TITLES[name])];
  if (first) {
    lines.push(element("span", ["First differs: ", element("code", visible(first.module))], { className: "bad" }));
    if (first.arises_in !== first.module) {
      lines.push(element("span", ["The difference arises before it, in the code of ", element("code", visible(first.arises_in))]));
    }
  } else {
    lines.push(element("span", "The same bits in every compared module", { className: "good" }));
  }
  const largest = logprobs_differing ? `, by up to ${largest_logprob_difference}` : "";
  lines.push(element("span", `${logprobs_differing} of ${logprobs_compared} log-probs differ${largest}`));
  return element("button", lines, { onclick: () => showComparison(name) });
}

function showComparison(name) {
  shown = name;
  const { first, modules } = report.comparisons[name];
  names.forEach((other, index) => byId("verdicts").children[index].setAttribute("aria-pressed", other === name));
  byId("heading").textContent = `${TITLES[name]}: layer by token`;
  byId("prompt").selectedIndex = first?.prompt ?? 0;
  const differing = modules.filter((module) => module.tokens_differing).length;
  byId("modules-summary").textContent = `${differing} of ${modules.length} modules differ`;
  byId("modules").replaceChildren(
    tableRow("th", ["Module, in order of execution", "Class", "Tokens that differ", "Largest difference"]),
    ...modules.map((module) => tableRow("td", [
      module.name, module.class_name, `${module.tokens_differing} of ${module.tokens_compared}`,
      module.largest_difference])));
  showMap();
}

function showMap() {
  const { layers, heat_maps } = report.comparisons[shown];
  const texts = report.token_texts[promptIndex()];
  const { differences } = heat_maps[promptIndex()];
  const headings = texts.map((text, position) => element("th", tokenLabel(text), {
    scope: "col", className: position >= texts.length - report.batch.decoded ? "decoded" : "" }));
  const rows = layers.map((layer, index) => element("tr", [
    element("th", visible(layer), { scope: "row" }), ...differences[index].map((value) => painted("td", value))]));
  byId("map").replaceChildren(element("thead", element("tr", [element("th"), ...headings])), element("tbody", rows));
  const layer = Math.max(0, differences.findIndex((row) => row.some(Boolean)));
  choose(layer, Math.max(0, differences[layer].findIndex(Boolean)));
}

function choose(layer, position) {
  const cell = byId("map").tBodies[0].rows[layer]?.cells[position + 1];
  if (cell?.tagName !== "TD") return null;
  chosen = { layer, position };
  byId("map").querySelector(".chosen")?.classList.remove("chosen");
  cell.classList.add("chosen");
  const { layers, modules, heat_maps } = report.comparisons[shown];
  const { differences, first_modules } = heat_maps[promptIndex()];
  const difference = differences[layer][position];
  const finding = difference ? `differs by ${difference}, first in ${modules[first_modules[layer][position]].name}`
                : difference === null ? "not compared" : "the same bits";
  byId("cell").replaceChildren(
    `Position ${position}, token ${report.batch.rows[promptIndex()][position]}: `,
    tokenLabel(report.token_texts[promptIndex()][position]), element("br"), visible(`${layers[layer]}: ${finding}`));
  return cell;
}

const { model, machine, batch } = report;
byId("title").textContent = document.title = `Drift in ${visible(model.name)}`;
byId("setup").textContent = visible([
  model.patched ? "Patched by truewarp" : `Stock transformers with ${model.attention} attention`, model.dtype,
  machine.device, `a batch of ${batch.rows.length}, padded on the ${batch.padding}`].join(" \u00b7 "));
byId("verdicts").append(...names.map(verdict));
byId("prompt").append(...report.token_texts.map((texts, index) => {
  // The end of a prompt, because a chat template starts them all alike.
  const text = [...texts.slice(0, texts.length - batch.decoded).join("")];
  return element("option", `${index + 1}: ${text.length > 90 ? "\u2026" : ""}${visible(text.slice(-90).join(""))}`);
}));
byId("legend").append(
  element("span", [painted("i", 0), "the same bits"]),
  ...SCALE.map(([bound], index) => element("span", [
    painted("i", SCALE[index - 1]?.[0] ?? bound / 2), bound < Infinity ? `below ${bound.toExponential()}` : "more"])),
  element("span", [painted("i", null), "not compared"]));
byId("run").append(
  ...Object.entries({ ...model, ...machine, "modules not compared": report.unaligned_modules.join(", ") || null })
    .map(([name, value]) => tableRow("td", [name, value ?? "none"])));

byId("prompt").onchange = showMap;
byId("map").onpointermove = byId("map").onclick = ({ target }) => {
  if (target.tagName === "TD") choose(target.parentNode.sectionRowIndex, target.cellIndex - 1);
};
byId("map").onkeydown = (event) => {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step) return;
  event.preventDefault();
  choose(chosen.layer + step[0], chosen.position + step[1])?.scrollIntoView({ block: "nearest", inline: "nearest" });
};
showComparison(shown);
