// The table: it follows the address, and the controls only change the address.
const RUNS_IN_STRIP = 10;
const CAUSES_AT_ONCE = 3;
const PRINTED_COLUMNS = 4;
const tableLines = [...$("matrix").querySelectorAll("[data-rows], [data-model]")];
const rowsOf = (line) => line.dataset.rows.split(",").map(Number);
const linkIn = (line, column) => line.cells[matrix.columns.indexOf(column) + 1].querySelector("a");

// A line of the table is a model, an op with its dtypes folded, or one dtype of an op.
function isChosen(line, { area, dtype }) {
  if (line.dataset.model) return !area && (!dtype || dtype === "*");
  const rows = rowsOf(line);
  const row = matrix.rows[rows[0]];
  if (area && row.area !== area) return false;
  if (!dtype) return line.dataset.kind === "op";
  return rows.length === 1 && ["*", row.dtype].includes(dtype);
}

// What fits the search and the status filter in one cell: cases by their numbers, or else the line itself.
function hits(line, column, chosen) {
  const link = linkIn(line, column);
  const says = (text) => wordsOf(chosen.text).every((word) => simple(text).includes(word));
  if (line.dataset.model) {
    const answer = column.models[line.dataset.model]?.answer;
    const fits = answer && says([line.cells[0].textContent, link.textContent, answer.reasons].join(" "));
    return fits && [undefined, link.dataset.like].includes(chosen.status) ? [line] : [];
  }
  const rows = rowsOf(line);
  const found = matching(rows, column, chosen);
  const unselected = rows.some((row) => !column.cells[row] && !column.outside.includes(row));
  return chosen.status === "not-run" && unselected && !found.length && says(line.cells[0].textContent) ? [line] : found;
}

const inUse = (column) => !column.superseded || column.unrepeated > 0;

function chosenColumns(lines, chosen) {
  const ofCard = matrix.columns.filter((column) => !chosen.card || cardName(column) === chosen.card);
  if (chosen.stacks) return ofCard;
  const current = ofCard.filter(inUse);
  if (!chosen.text) return current;
  // A search also shows the earlier stacks that have something which no current one has.
  const hitsIn = (column) => lines.flatMap((line) => hits(line, column, chosen));
  const found = new Set(current.flatMap(hitsIn));
  return ofCard.filter((column) => inUse(column) || hitsIn(column).some((hit) => !found.has(hit)));
}

function panelOf(line, column) {
  const model = matrix.models[line.dataset.model];
  if (model) return { stack: column.key, model: model.name, scope: model.scope };
  const row = matrix.rows[rowsOf(line)[0]];
  return { stack: column.key, op: opKey(row), ...(line.dataset.kind === "dtype" && { of: row.dtype }) };
}

function decorate(line, column, chosen) {
  const link = linkIn(line, column);
  if (!link) return;
  link.href = address({ ...chosen, ...panelOf(line, column) });
  if (line.dataset.model) return;
  if (!link.querySelector(".strip")) {
    const statuses = matrix.runs.length > 1 ? standings(column, casesOf(rowsOf(line))).slice(-RUNS_IN_STRIP) : [];
    const label = `After the latest runs: ${statuses.join(", ")}`;
    const strip = html("span", { class: "strip", title: label }, statuses.length > 1 && statuses.map((status) => MARKS[status]));
    link.querySelector("small").after(strip);
    link.append(html("em", { class: "found" }));
  }
  link.querySelector(".found").textContent = chosen.text ? `${plural(hits(line, column, chosen).length, "case")} found` : "";
}

function showTable(chosen) {
  const candidates = tableLines.filter((line) => isChosen(line, chosen));
  const columns = chosenColumns(candidates, chosen);
  const narrowed = chosen.text || chosen.status;
  const lines = candidates.filter((line) => !narrowed || columns.some((column) => hits(line, column, chosen).length));
  for (const line of tableLines) line.hidden = !lines.includes(line);
  for (const line of lines) columns.forEach((column) => decorate(line, column, chosen));
  showColumns($("matrix"), columns);
  for (const body of $("matrix").tBodies) body.hidden = !body.querySelector("tr:not(.area, [hidden])");
  const share = (part, whole, noun) => `${part.length} of ${plural(whole.length, noun)}`;
  $("shown").value = `${share(lines, candidates, "row")}, ${share(columns, matrix.columns, "stack")}`;
  $("printed").textContent = plain([$("shown").value, ...Object.entries(chosen).map((pair) => pair.join(": "))].join("; "));
  const draw = () => overview(lines.filter((line) => line.dataset.rows).map(rowsOf), columns);
  draw();
  onresize = draw;
  onbeforeprint = () => paginate(columns);
}

function showColumns(table, columns) {
  for (const line of table.querySelectorAll("tr:not(.area)")) {
    matrix.columns.forEach((column, index) => { line.cells[index + 1].hidden = !columns.includes(column); });
  }
  for (const heading of table.querySelectorAll(".area th")) heading.colSpan = columns.length + 1;
}

// Paper cannot scroll, so it gets one table for every few columns.
function paginate(columns) {
  $("sheets").replaceChildren();
  const width = Math.ceil(columns.length / Math.ceil(columns.length / PRINTED_COLUMNS));
  for (let start = 0; start < columns.length; start += width) {
    const table = $("matrix").cloneNode(true);
    table.removeAttribute("id");
    showColumns(table, columns.slice(start, start + width));
    $("sheets").append(table);
  }
}

function showCauses() {
  const failing = matrix.columns.filter((column) => !column.superseded).flatMap((column) =>
    column.cells.flatMap((cell, row) => (cell?.cases ?? []).map((entry) => ({ column, row, result: entry.case }))))
    .filter(({ result }) => FAILURES.includes(result.status));
  const causeOf = ({ result }) => result.cause || result.diagnosis?.cause || result.message.split("\n")[0];
  const hardening = (group) => group.every(({ result }) => result.reach === "hardening");
  const groups = [...Map.groupBy(failing, causeOf).values()];
  groups.sort((one, other) => hardening(one) - hardening(other) || other.length - one.length);
  fill($("causes"), {}, paged(groups, (group) => {
    const { column, row, result } = group[0];
    const href = address({ stack: column.key, op: opKey(matrix.rows[row]), case: result.id });
    const ops = unique(group.map((each) => each.result.op || each.result.area));
    const cards = unique(group.map((each) => cardName(each.column)));
    return html("li", {}, html("a", { href }, causeOf(group[0]) || result.status), ` in ${some(ops, 3)} on ${some(cards, 2)}`);
  }, CAUSES_AT_ONCE));
}

function offer(name, values) {
  const select = $("filters").elements[name];
  const known = [...select.options].map((option) => option.value);
  select.append(...unique(values).filter((value) => !known.includes(value)).map((value) => new Option(plain(value), value)));
}

let drawnFor = null;
function show() {
  const chosen = view();
  const filters = pick(chosen, FILTERS);
  for (const name of FILTERS) {
    // A link may ask for something that this edition of the page no longer has.
    if (name !== "text") offer(name, [chosen[name] ?? ""]);
    $("filters").elements[name].value = chosen[name] ?? "";
  }
  if (drawnFor !== address(filters)) showTable(filters);
  drawnFor = address(filters);
  showPanel(chosen);
}

offer("area", matrix.rows.map((row) => row.area));
offer("dtype", matrix.rows.map((row) => row.dtype).sort());
offer("card", matrix.columns.map(cardName));
offer("status", unique(ORDER.map(family)));
$("filters").hidden = false;
$("filters").addEventListener("submit", (event) => event.preventDefault());
$("filters").addEventListener("input", ({ target }) => {
  const filters = Object.fromEntries([...new FormData($("filters"))].filter(([, value]) => value));
  // Back undoes a whole search, and not each of its letters.
  go(filters, { replace: target.name === "text" && "text" in view() && "text" in filters });
  show();
});

// A selection that is dragged out of the panel ends in a click on the backdrop.
let pressed = null;
$("detail").addEventListener("pointerdown", ({ target }) => { pressed = target; });
$("detail").addEventListener("click", ({ target }) => {
  if (target.matches(".close") || (target === $("detail") && pressed === target)) $("detail").close();
});
$("detail").addEventListener("close", () => {
  if (!$("detail").open && view().stack) go(pick(view(), FILTERS));
});

// The header and the first column stay in place, so a cell that gets the focus must come out from under them.
$("matrix").addEventListener("focusin", ({ target }) => {
  if (!target.matches(":focus-visible")) return;
  const corner = $("matrix").rows[0].cells[0];
  target.style.scrollMargin = `${corner.offsetHeight + 4}px 4px 4px ${corner.offsetWidth + 4}px`;
  target.scrollIntoView({ block: "nearest", inline: "nearest" });
});
addEventListener("afterprint", () => $("sheets").replaceChildren());
addEventListener("hashchange", show);
showCauses();
show();
