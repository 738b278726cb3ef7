// The panel of one cell: a model's answer, or an op's cases and history.
const CASES_AT_ONCE = 20;
const PERIODS_AT_ONCE = 6;
const LANES_AT_ONCE = 8;
const CARDS_NAMED = 8;

// The first few nodes, and a button for more.
function paged(items, draw, count) {
  if (items.length <= count) return items.map(draw);
  const more = html("button", { class: "more" }, `Show more (${(items.length - count).toLocaleString("en")} left)`);
  more.addEventListener("click", () => {
    const rest = html("div", { tabindex: -1 }, paged(items.slice(count), draw, 5 * count));
    more.replaceWith(rest);
    rest.focus();
  });
  return [...items.slice(0, count).map(draw), more];
}

function conditions({ night }) {
  const { revision, seed } = matrix.runs[night.run];
  return { ...matrix.columns[night.column].versions, suite: revision, seed: String(seed) };
}

// Runs in a row with one outcome on one stack, newest first.
function periods(steps) {
  const outcome = (step) => JSON.stringify([step.status, step.wrong, step.causes, step.night.column]);
  const found = [];
  steps.forEach((step, place) => {
    const before = steps[place - 1];
    if (before && outcome(before) === outcome(step)) found.at(-1).steps.push(step);
    else found.push({ before, steps: [step] });
  });
  return found.reverse();
}

function period({ before, steps }) {
  const [first, last] = [steps[0], steps.at(-1)];
  const [now, then] = [conditions(first), before && conditions(before)];
  const changes = Object.keys({ ...now, ...then }).filter((key) => before && now[key] !== then[key])
    .map((key) => `${key} ${then[key] || "none"} → ${now[key] || "none"}`);
  const notes = [
    first.known > 1 && first.wrong && `${first.wrong} of ${plural(first.known, "case")}`,
    first.ran < first.known && `${first.ran} of ${first.known} ran again`,
    first.retired && `${plural(first.retired, "case")} that had not passed left the suite`,
  ];
  const span = steps.length > 1 ? `${when(first.night.run)} to ${when(last.night.run)}, ${steps.length} runs` : when(first.night.run);
  return html("div", { class: "period" }, badge(first.status), html("div", {},
    html("b", {}, span), notes.filter(Boolean).map((note) => `; ${note}`),
    first.causes.length && html("p", {}, some(first.causes, 3)),
    html("p", { class: "soft" }, stackName(matrix.columns[first.night.column])),
    before && html("p", { class: "change" }, changes.length ? `Changed: ${changes.join(", ")}` : "No recorded version changed")));
}

const lane = ({ cards, steps }) => html("section", { class: "lane" },
  html("h4", {}, some(cards, CARDS_NAMED)), paged(periods(steps), period, PERIODS_AT_ONCE));

function facts({ case: result, run, count, cards }) {
  const { worst, diagnosis, timings } = result;
  const source = matrix.runs[run];
  const kernels = Object.entries(result.kernels ?? {}).map(([name, fused]) => (fused ? name : `${name} (composed)`));
  const isNews = result.cause && ![result.message, diagnosis?.cause].some((text) =>
    text && (text.includes(result.cause) || result.cause.includes(text)));
  const bound = result.message.includes("MUST bound") ? "MUST bound" : "bound";
  const largestOn = result.status === "passed" && count > 1 ? `, the largest, on ${cards[0]}` : "";
  return factList([
    ["cards", cards.join(", ") + (count > cards.length ? ` and ${count - cards.length} more` : "")],
    ["diagnosis", diagnosis && `${diagnosis.cause} [${diagnosis.id}]`], ["cause", isNews && result.cause],
    ["next step", diagnosis?.next_step], ["repeat", result.repeat, "command"], ["message", result.message],
    ["worst element", worst && `[${worst.index.join(", ")}]: expected ${worst.expected}, got ${worst.got}, ${bound} ${worst.bound}`],
    ["error / SHOULD bound", result.ratio != null && times(result.ratio) + largestOn],
    ["rule", [result.rule, ...(result.also_broken ?? [])].join(", ")], ["reach", result.reach], ["origin", result.origin],
    ["intermittent", result.flaky && "the same call was both right and wrong"],
    ["kernels", kernels.join(", ")],
    ["fastest call", timings && `${+(1000 * Math.min(...timings)).toPrecision(3)} ms`],
    ...Object.entries(result.notes ?? {}),
    ["run", `${source.id}, ${source.depth} depth, seed ${source.seed}`],
    ["signal", result.signal], ["stderr", result.stderr, "log"],
  ]);
}

function caseItem(column, number, isOpen) {
  const entries = entriesOf(column).get(number) ?? [];
  const status = worstOf(statusesOf(column, number)) ?? "not-run";
  const ratio = largest(entries.map((entry) => entry.case.ratio));
  const note = status === "passed" && findingsOf(column).has(number) && "did not always pass";
  const summary = html("summary", {}, badge(status), html("code", {}, caseId(number)),
    html("small", {}, note || (ratio != null && `error / SHOULD bound ${times(ratio)}`)));
  const node = html("details", { class: "case" }, summary);
  // Where some cards fail, those that pass are in the history.
  const told = entries.filter((entry) => status === "passed" || entry.case.status !== "passed");
  const load = () => node.children.length === 1 && fill(node, {}, [
    told.length ? paged(told, facts, 2) : html("p", { class: "soft" }, "Its details are in the run's own results.json."),
    html("h3", {}, "History of this case"), paged(lanes(column, [number]), lane, LANES_AT_ONCE),
  ]);
  summary.addEventListener("click", () => {
    load();
    const { case: before, ...rest } = view();
    if (!node.open) go({ ...rest, case: caseId(number) }, { replace: true });
    else if (before === caseId(number)) go(rest, { replace: true });
  });
  if (isOpen) load();
  node.open = isOpen;
  return node;
}

function caseList(column, numbers, linked) {
  // Passes come last, and of them first those that did not always pass.
  const rank = remembered((number) => {
    const status = worstOf(statusesOf(column, number));
    if (status !== "passed") return ORDER.indexOf(status);
    return findingsOf(column).has(number) ? ORDER.length : ORDER.length + 1;
  });
  const ratio = (number) => entriesOf(column).get(number)?.[0].case.ratio ?? 0;
  const sorted = numbers.toSorted((one, other) => rank(one) - rank(other) || ratio(other) - ratio(one));
  const worstFails = sorted.length && rank(sorted[0]) < ORDER.length;
  const first = linked ?? (worstFails || sorted.length === 1 ? sorted[0] : null);
  const listed = first == null ? sorted : unique([first, ...sorted]);
  return paged(listed, (number) => caseItem(column, number, number === first), CASES_AT_ONCE);
}

function opPanel(column, chosen, width) {
  const rows = [...matrix.rows.keys()].filter((row) =>
    opKey(matrix.rows[row]) === chosen.op && [undefined, matrix.rows[row].dtype].includes(chosen.of));
  const cells = cellsOf(rows, column);
  if (!cells.length) return null;
  const all = matching(rows, column, {});
  const fitting = matching(rows, column, chosen);
  const { text, status, ...unfiltered } = chosen;
  const count = (each) => cells.reduce((sum, cell) => sum + (cell.counts[each] ?? 0), 0);
  const allLanes = lanes(column, casesOf(rows));
  const ratio = ratioOf(rows, column);
  const errors = timeline(rows, allLanes, width);
  const linked = caseNumbers.get(chosen.case);
  return [rowName(rows),
    html("p", {}, ORDER.filter(count).map((each) => [badge(each), ` ${count(each).toLocaleString("en")}\u2003`])),
    chosen.case && linked == null && html("p", {}, `This page has no result for ${chosen.case}.`),
    html("h3", {}, "Cases, worst first"),
    fitting.length < all.length && html("p", { class: "soft" }, `${fitting.length} of ${all.length} fit the filters. `,
      html("a", { href: address(unfiltered) }, "Show all")),
    caseList(column, fitting, linked),
    html("div", { id: "history" }, html("h3", {}, "History of all its cases"), paged(allLanes, lane, LANES_AT_ONCE)),
    ratio != null && [html("h3", {}, `Error / SHOULD bound: at most ${times(ratio)}`), histogram(cells, width)],
    errors && [html("h3", {}, "Largest error in each whole run, by host"), errors]];
}

function modelPanel(column, chosen) {
  const index = matrix.models.findIndex(({ name, scope }) => name === chosen.model && scope === chosen.scope);
  if (!column.models[index]) return null;
  const { answer, run } = column.models[index];
  const cell = document.querySelector(`[data-model="${index}"]`).cells[matrix.columns.indexOf(column) + 1];
  const ops = unique(matrix.rows.filter((row, place) => answer.ops.includes(row.op) && column.cells[place]).map(opKey));
  return [answer.model,
    html("p", { class: `verdict ${cell.firstChild.dataset.like}` }, cell.querySelector("b").textContent),
    factList([["tried with", answer.scope], ["run", `${matrix.runs[run].id} on ${matrix.runs[run].host}, ${when(run)}`]]),
    html("ul", {}, answer.reasons.map((reason) => html("li", {}, reason))),
    ops.map((op) => html("p", {}, html("a", { href: linkTo({ stack: column.key, op }) }, `The cases of ${op}`)))];
}

function showPanel(chosen) {
  const dialog = $("detail");
  if (!chosen.stack) return dialog.close();
  if (!dialog.open) dialog.showModal();
  const column = matrix.columns.find(({ key }) => key === chosen.stack);
  const draw = "model" in chosen ? modelPanel : opPanel;
  const gone = ["No longer here", html("p", {}, "This page no longer has the results that the link is for.")];
  const [title, ...body] = (column && draw(column, chosen, dialog.clientWidth - 48)) ?? gone;
  const close = html("button", { class: "close" }, "Close");
  dialog.replaceChildren(html("div", {}, close, html("h2", { id: "detail-title" }, title),
    column && html("p", { class: "lede" }, fullName(column), column.superseded && " (an earlier stack)"), body));
  close.focus();
}
