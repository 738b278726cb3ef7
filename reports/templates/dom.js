"use strict";
// The data, the address, and how things are named. Text from a record only ever becomes a text node.
const $ = (id) => document.getElementById(id);
const matrix = JSON.parse($("data").textContent);
const MARKS = JSON.parse($("data").dataset.marks);
const ORDER = JSON.parse($("data").dataset.order);
const FAILURES = ["failed", "error", "crashed", "timeout"];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  const present = children.flat(Infinity).filter(Boolean);
  node.append(...present.map((child) => (typeof child === "string" ? plain(child) : child)));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const plain = (text) => text.replace(/\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069]/g, "");
const badge = (status) => html("span", { class: `badge ${status}` }, `${MARKS[status]} ${status.replace("-", " ")}`);
// A command is selected whole by one click, and a log stays folded.
function factValue(value, kind) {
  if (!kind) return value;
  const text = html("pre", { class: kind }, value);
  if (kind === "command") return text;
  return html("details", {}, html("summary", {}, plural(value.trimEnd().split("\n").length, "line")), text);
}
const factList = (facts) => html("dl", {}, facts.filter(([, value]) => value).map(([label, value, kind]) =>
  [html("dt", {}, label), html("dd", {}, factValue(value, kind))]));

function times(ratio) {
  if (ratio >= 1e30) return "not finite";
  if (ratio >= 1e4) return ratio.toExponential(1);
  const digits = Math.abs(ratio - 1) < 0.01 ? 6 : 3; // Never rounded onto the other side of 1.
  return String(Number(ratio.toPrecision(digits)));
}
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const unique = (values) => [...new Set(values)];
const some = (names, most) => names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");
const worstOf = (statuses) => ORDER.find((status) => statuses.includes(status));
const family = (status) => (FAILURES.includes(status) ? "failed" : status);
const opKey = (row) => `${row.area}/${row.op}`;
const cardName = (column) => [column.backend, column.card, column.simulated && "(simulated)"].filter(Boolean).join(" ");
const stackName = (column) => Object.entries(column.versions).map((pair) => pair.join(" ")).join(", ");
const fullName = (column) => [cardName(column), stackName(column)].filter(Boolean).join(", ");
const when = (run) => matrix.runs[run].started.slice(0, 16).replace("T", " ");
function rowName(rows) {
  const { op, area, dtype } = matrix.rows[rows[0]];
  return [op || area, rows.length === 1 && dtype].filter(Boolean).join(" · ");
}

// The address holds the whole view, by name and never by position, so that a link outlives a republish.
const FILTERS = ["text", "area", "dtype", "card", "status", "stacks"];
const view = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const pick = (values, names) => Object.fromEntries(names.filter((name) => values[name]).map((name) => [name, values[name]]));
const address = (values) => `#${new URLSearchParams(values)}`;
const linkTo = (panel) => address({ ...pick(view(), FILTERS), ...panel });
function go(values, { replace = false } = {}) {
  const url = location.href.split("#")[0] + (Object.keys(values).length ? address(values) : "");
  history[replace ? "replaceState" : "pushState"](null, "", url);
}
