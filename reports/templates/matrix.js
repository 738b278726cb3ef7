"use strict";
// Text from a record only ever becomes a text node.
const $ = (id) => document.getElementById(id);
const matrix = JSON.parse($("data").textContent);
const MARKS = JSON.parse($("data").dataset.marks);
const FAILURES = ["failed", "error", "crashed", "timeout"];
const [STRIP, NIGHTS, CROWD, PLOTTED] = [10, 60, 8, 12];
const [LOW, HIGH] = [matrix.edges[0], matrix.edges.at(-1)];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter(Boolean).map((child) => (typeof child === "string" ? plain(child) : child)));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const plain = (text) => text.replace(/\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069]/g, "");
const badge = (status) => html("span", { class: `badge ${status}` }, `${MARKS[status]} ${status.replace("-", " ")}`);
function times(ratio) {
  if (ratio >= 1e30) return "not finite";
  return ratio >= 1e4 ? ratio.toExponential(1) : String(+ratio.toPrecision(Math.abs(ratio - 1) < 0.01 ? 6 : 3));
}
const rowName = (row) => [row.op || row.area, row.dtype].filter(Boolean).join(" · ");
const cardName = (column) => [column.backend, column.card, column.simulated && "(simulated)"].filter(Boolean).join(" ");
const stackName = (column) => Object.entries(column.versions).map((pair) => pair.join(" ")).join(", ");
// Where a ratio lies on the logarithmic axis, from 0 to 1.
const along = (ratio) => Math.log(Math.min(Math.max(ratio, LOW), HIGH) / LOW) / Math.log(HIGH / LOW);
const TICKS = [[LOW, `≤ 1/${1 / LOW}`], [1 / 16, "1/16"], [1, "bound"], [16, "16×"], [HIGH, `≥ ${HIGH}×`]];

const chart = (width, height, label, ...children) =>
  svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, ...children);
const mark = (x, y, status, title) =>
  svg("text", { x, y: y + 4.5, class: `mark ${status}` }, MARKS[status], svg("title", {}, title));
const axis = (x, y1, y2, labelY) => TICKS.flatMap(([ratio, label]) => [
  svg("line", { x1: x(ratio), x2: x(ratio), y1, y2, class: ratio === 1 ? "bound" : "" }),
  svg("text", { x: x(ratio), y: labelY, "text-anchor": "middle" }, label),
]);

// The runs of a column's card up to the last one on its stack, oldest first.
function nights(row, column, most) {
  const history = matrix.histories[matrix.columns[column].history];
  const last = history.findIndex((night) => night.column === column);
  return history.slice(last).filter((night) => night.rows[row]).slice(0, most).reverse();
}

function overview(rows, columns) {
  const has = (row, index) => matrix.columns[index].cells[row]?.ratio != null;
  const plotted = columns.filter((index) => rows.some((row) => has(row, index))).slice(0, PLOTTED);
  const measured = (row) => plotted.filter((index) => has(row, index));
  const number = (index) => plotted.length > 1 && plotted.indexOf(index) + 1;
  const name = (index) => `${cardName(matrix.columns[index])}, ${stackName(matrix.columns[index])}`;
  $("key").replaceChildren(...plotted.map((index) => html("li", {}, html("b", {}, number(index)), " ", name(index))));
  const drawn = rows.filter((row) => measured(row).length);
  const height = 28 + 22 * drawn.length;
  $("margins").hidden = !drawn.length;
  const width = Math.min(Math.max($("plot").clientWidth, 480), 960);
  const x = (ratio) => 200 + (width - 230) * along(ratio);
  $("plot").replaceChildren(chart(width, height, "Largest error over bound of each row", axis(x, 18, height, 11),
    drawn.map((row, place) => {
      const y = 32 + 22 * place;
      return [
        svg("line", { x1: x(LOW), x2: x(HIGH), y1: y, y2: y }),
        svg("text", { x: 186, y: y + 4, "text-anchor": "end" }, rowName(matrix.rows[row])),
        ...measured(row).map((index) => {
          const { ratio, status } = matrix.columns[index].cells[row];
          return svg("a", { href: `#cell-${row}-${index}` },
            mark(x(ratio), y, status, `${name(index)}: ${times(ratio)}`),
            svg("text", { x: x(ratio) + 5, y: y + 8, class: "number" }, number(index)));
        }),
      ];
    })));
}

function histogram(cell) {
  const width = 660 / (matrix.edges.length - 1);
  const x = (ratio) => 40 + 660 * along(ratio);
  const tallest = Math.max(...Object.values(cell.histogram));
  return chart(740, 112, "Results by error over bound", axis(x, 0, 92, 107),
    Object.entries(cell.histogram).map(([step, count]) => {
      const height = Math.max(2, (86 * count) / tallest);
      const tone = matrix.edges[step] <= 1 ? "passed" : FAILURES.includes(cell.status) ? "failed" : "degraded";
      const box = { x: 41 + width * (step - 1), y: 92 - height, width: width - 2, height, class: `mark ${tone}` };
      return svg("rect", box, svg("title", {}, `${count} results`));
    }));
}

function timeline(row, shown) {
  const x = (place) => 75 + (645 * (place + 0.5)) / shown.length;
  const measured = shown.some((night) => night.rows[row][1] != null);
  const [floor, y] = [measured ? 132 : 28, (ratio) => (ratio == null ? floor - 12 : 110 - 100 * along(ratio))];
  const date = (night) => matrix.runs[night.run].started.slice(0, 10);
  const points = shown.flatMap(({ rows }, place) => (rows[row][1] == null ? [] : `${x(place)},${y(rows[row][1])}`));
  return chart(740, floor + 18, "Status and largest error over bound in each run",
    measured && TICKS.map(([ratio, label]) => [
      svg("line", { x1: 70, x2: 725, y1: y(ratio), y2: y(ratio), class: ratio === 1 ? "bound" : "" }),
      svg("text", { x: 62, y: y(ratio) + 4, "text-anchor": "end" }, label),
    ]),
    svg("polyline", { points: points.join(" ") }),
    shown.map((night, place) => {
      const [status, ratio] = night.rows[row];
      const stack = stackName(matrix.columns[night.column]);
      const title = [date(night), matrix.runs[night.run].host, stack, status, ratio != null && times(ratio)];
      const changed = place > 0 && night.column !== shown[place - 1].column;
      const dated = (shown.length - 1 - place) % Math.ceil(shown.length / 6) === 0;
      return [
        changed && svg("line", { x1: x(place - 0.5), x2: x(place - 0.5), y1: 0, y2: floor, class: "change" }),
        mark(x(place), y(ratio), status, title.filter(Boolean).join("\n")),
        dated && svg("text", { x: Math.min(x(place), 705), y: floor + 13, "text-anchor": "middle" }, date(night)),
      ];
    }));
}

function entry({ case: result, run, count, cards }, place) {
  const { worst, diagnosis, timings } = result;
  const source = matrix.runs[run];
  const kernels = Object.entries(result.kernels ?? {}).map(([name, fused]) => (fused ? name : `${name} (composed)`));
  const facts = [
    ["message", result.message], ["cause", result.cause !== result.message && result.cause],
    ["diagnosis", diagnosis && `${diagnosis.cause} [${diagnosis.id}]`], ["next step", diagnosis?.next_step],
    ["rule", result.rule], ["reach", result.reach], ["origin", result.origin],
    ["worst element", worst && `[${worst.index.join(", ")}]`],
    ["expected", worst?.expected], ["got", worst?.got], ["bound", worst?.bound],
    ["intermittent", result.flaky && "the same call was both right and wrong"],
    ["kernels", kernels.join(", ")],
    ["fastest call", timings && `${+(1000 * Math.min(...timings)).toPrecision(3)} ms`],
    ...Object.entries(result.notes ?? {}),
    ["cards", cards.join(", ") + (count > cards.length ? ` and ${count - cards.length} more` : "")],
    ["run", `${source.id}, ${source.depth} depth, seed ${source.seed}`],
    ["signal", result.signal], ["stderr", result.stderr, "log"], ["repeat", result.repeat, "command"],
  ];
  const node = html("details", {},
    html("summary", {}, badge(result.status), " ", html("code", {}, result.id),
      result.ratio != null && html("small", {}, `error / bound ${times(result.ratio)}`)),
    html("dl", {}, facts.filter(([, value]) => value).map(([label, value, kind]) => [
      html("dt", {}, label), html("dd", {}, kind ? html("pre", { class: kind }, value) : value),
    ])));
  node.open = place === 0 && result.status !== "passed";
  return node;
}

// The address names the open cell, so a link to a failure can be shared.
function showDetail() {
  const [row, index] = (/^#cell-(\d+)-(\d+)$/.exec(location.hash) ?? []).slice(1).map(Number);
  const column = matrix.columns[index];
  const cell = column?.cells[row];
  if (!cell) return $("detail").close();
  const total = Object.values(cell.counts).reduce((sum, count) => sum + count);
  const listed = cell.cases.reduce((sum, { count }) => sum + count, 0);
  const shown = nights(row, index, NIGHTS);
  const changes = new Set(shown.map((night) => night.column)).size > 1;
  $("detail").replaceChildren(html("div", {},
    html("button", { class: "close" }, "Close"),
    html("h2", { id: "detail-title" }, rowName(matrix.rows[row])),
    html("p", { class: "lede" }, `${cardName(column)} · ${stackName(column)} · ${cell.date}`),
    html("p", {}, Object.entries(cell.counts).map(([status, count]) => [badge(status), ` ${count}\u2003`])),
    cell.ratio != null && [html("h3", {}, `Error over bound: at most ${times(cell.ratio)}`), histogram(cell)],
    shown.length > 1 && [html("h3", {}, "History", changes && " (a dashed line is a change of stack)"), timeline(row, shown)],
    html("h3", {}, "Cases, worst first"), cell.cases.map(entry),
    listed < total && html("p", { class: "lede" }, `${total - listed} more results are in the runs' own records.`)));
  if (!$("detail").open) $("detail").showModal();
}

function matches(row, column, { text, status }) {
  const cell = column.cells[row];
  const statuses = cell ? Object.keys(cell.counts) : ["not-run"];
  if (status && !statuses.some((each) => (FAILURES.includes(each) ? "failed" : each) === status)) return false;
  const has = (value) => value?.toLowerCase().includes(text.trim().toLowerCase());
  return Object.values(matrix.rows[row]).some(has) ||
    Boolean(cell?.cases.some(({ case: result }) => [result.id, result.message, result.cause].some(has)));
}

function applyFilters() {
  const chosen = Object.fromEntries(new FormData($("filters")));
  const visible = matrix.columns.map((column) =>
    (!chosen.card || cardName(column) === chosen.card) && !(chosen.stacks && column.superseded));
  const columns = [...visible.keys()].filter((index) => visible[index]);
  const rows = [];
  for (const line of $("matrix").rows) {
    if (line.className === "area") continue;
    visible.forEach((shown, index) => { line.cells[index + 2].hidden = !shown; });
    if (!line.dataset.row) continue;
    const row = +line.dataset.row;
    line.hidden = ["area", "dtype"].some((key) => chosen[key] && matrix.rows[row][key] !== chosen[key]) ||
      !columns.some((index) => matches(row, matrix.columns[index], chosen));
    if (line.hidden) continue;
    rows.push(row);
    for (const index of columns) addStrip(line.cells[index + 2].querySelector("a"), row, index);
  }
  for (const body of $("matrix").tBodies) body.hidden = !body.querySelector("[data-row]:not([hidden])");
  $("shown").value = `${rows.length} of ${matrix.rows.length} rows, ${columns.length} of ${visible.length} stacks`;
  overview(rows, columns);
}

function addStrip(link, row, column) {
  if (!link || link.querySelector(".strip")) return;
  const statuses = nights(row, column, STRIP).map((night) => night.rows[row][0]);
  const title = `Latest runs, oldest first: ${statuses.join(", ")}`;
  if (statuses.length > 1) link.append(html("span", { class: "strip", title }, statuses.map((status) => MARKS[status])));
}

const choices = {
  area: matrix.rows.map((row) => row.area),
  dtype: matrix.rows.map((row) => row.dtype).sort(),
  card: matrix.columns.map(cardName),
  status: ["failed", "degraded", "unsupported", "not-run", "skipped", "passed"],
};
for (const [name, values] of Object.entries(choices)) {
  $("filters").elements[name].append(...[...new Set(values)].filter(Boolean).map((value) => new Option(plain(value), value)));
}
if (matrix.columns.length > CROWD) $("filters").elements.stacks.value = "current";
$("filters").hidden = false;
$("filters").addEventListener("input", applyFilters);
$("filters").addEventListener("submit", (event) => event.preventDefault());
$("detail").addEventListener("click", ({ target }) => target.matches("dialog, .close") && $("detail").close());
$("detail").addEventListener("close", () => {
  if (!$("detail").open) history.replaceState(null, "", location.href.split("#")[0]);
});
addEventListener("hashchange", showDetail);
applyFilters();
showDetail();
