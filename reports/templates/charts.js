// The charts. Each is drawn at the width that it gets, so that its labels keep their size.
const [LOW, HIGH] = [matrix.edges[0], matrix.edges.at(-1)];
const PLOTTED = 12;
// Where a ratio lies on the logarithmic axis, from 0 to 1.
const along = (ratio) => Math.log(Math.min(Math.max(ratio, LOW), HIGH) / LOW) / Math.log(HIGH / LOW);
const TICKS = [[LOW, `≤ 1/${1 / LOW}`], [1 / 16, "1/16"], [1, "bound"], [16, "16×"], [HIGH, `≥ ${HIGH}×`]];

const chart = (width, height, label, ...children) =>
  svg("svg", { viewBox: `0 0 ${width} ${height}`, width, role: "img", "aria-label": label }, ...children);
const mark = (x, y, status, title) =>
  svg("text", { x, y: y + 4.5, class: `mark ${status}` }, MARKS[status], svg("title", {}, title));
const axis = (x, y1, y2, labelY) => TICKS.flatMap(([ratio, label]) => [
  svg("line", { x1: x(ratio), x2: x(ratio), y1, y2, class: ratio === 1 ? "bound" : "" }),
  svg("text", { x: x(ratio), y: labelY, "text-anchor": "middle" }, label),
]);
const cellsOf = (rows, column) => rows.map((row) => column.cells[row]).filter(Boolean);
function largest(ratios) {
  const measured = ratios.filter((ratio) => ratio != null);
  return measured.length ? Math.max(...measured) : null;
}
const ratioOf = (rows, column) => largest(cellsOf(rows, column).map((cell) => cell.ratio));

function overview(lines, columns) {
  const measured = (rows) => columns.filter((column) => ratioOf(rows, column) != null);
  const plotted = measured(lines.flat()).slice(0, PLOTTED);
  const number = (column) => plotted.length > 1 && String(plotted.indexOf(column) + 1);
  $("key").replaceChildren(...plotted.map((column) => html("li", {}, html("b", {}, number(column)), " ", fullName(column))));
  const drawn = lines.filter((rows) => measured(rows).length);
  $("margins").hidden = !drawn.length;
  const width = Math.min(Math.max($("plot").clientWidth, 280), 960);
  // On a phone each name goes above its line.
  const narrow = { left: 28, pitch: 36, label: { x: 0, dy: -11 } };
  const wide = { left: 250, pitch: 22, label: { x: 236, dy: 4, "text-anchor": "end" } };
  const { left, pitch, label } = width < 600 ? narrow : wide;
  const x = (ratio) => left + (width - left - 28) * along(ratio);
  const height = 28 + pitch * drawn.length;
  $("plot").replaceChildren(chart(width, height, "Largest error over bound of each row", axis(x, 18, height, 11),
    drawn.map((rows, place) => {
      const y = 10 + pitch * (place + 1);
      return [
        svg("line", { x1: x(LOW), x2: x(HIGH), y1: y, y2: y }),
        svg("text", { ...label, y }, rowName(rows)),
        measured(rows).filter((column) => plotted.includes(column)).map((column) => {
          const ratio = ratioOf(rows, column);
          const status = worstOf(cellsOf(rows, column).map((cell) => cell.status));
          return [
            mark(x(ratio), y, status, `${fullName(column)}: ${times(ratio)}`),
            svg("text", { x: x(ratio) + 5, y: y + 8, class: "number" }, number(column)),
          ];
        }),
      ];
    })));
}

function histogram(cells, width) {
  const counts = [];
  for (const [step, count] of cells.flatMap((cell) => Object.entries(cell.histogram))) counts[step] = (counts[step] ?? 0) + count;
  const pitch = (width - 56) / (matrix.edges.length - 1);
  const x = (ratio) => 28 + (width - 56) * along(ratio);
  const beyond = cells.some((cell) => FAILURES.includes(cell.status)) ? "failed" : "degraded";
  return chart(width, 112, "Results by error over bound", axis(x, 0, 92, 107), counts.map((count, step) => {
    const height = Math.max(2, (86 * count) / largest(counts));
    const tone = matrix.edges[step] <= 1 ? "passed" : beyond;
    const box = { x: 29 + pitch * (step - 1), y: 92 - height, width: pitch - 2, height, class: `mark ${tone}` };
    return svg("rect", box, svg("title", {}, plural(count, "result")));
  }));
}

// One line for each host. A run of only some of the cases is left out: its smaller error would look like a mend.
function timeline(rows, allLanes, width) {
  const ratio = (night) => largest(rows.map((row) => night.rows[row]?.[1]));
  const whole = allLanes.flatMap(({ steps }) => steps.filter((step) => step.ran === step.known).map((step) => step.night));
  const nights = unique(whole).filter((night) => ratio(night) != null).sort((one, other) => other.run - one.run);
  if (nights.length < 2) return null;
  const x = (night) => 56 + ((width - 62) * nights.indexOf(night)) / (nights.length - 1);
  const y = (value) => 110 - 100 * along(value);
  const hosts = Map.groupBy(nights, (night) => matrix.runs[night.run].host);
  return chart(width, 132, "Largest error over bound in each run",
    TICKS.map(([value, label]) => [
      svg("line", { x1: 52, x2: width, y1: y(value), y2: y(value), class: value === 1 ? "bound" : "" }),
      svg("text", { x: 48, y: y(value) + 4, "text-anchor": "end" }, label),
    ]),
    [...hosts.values()].map((its) => svg("polyline", { points: its.map((night) => `${x(night)},${y(ratio(night))}`).join(" ") })),
    nights.map((night) => svg("circle", { cx: x(night), cy: y(ratio(night)), r: 2.5 },
      svg("title", {}, `${when(night.run)}, ${matrix.runs[night.run].host}: ${times(ratio(night))}`))),
    svg("text", { x: 52, y: 128 }, when(nights[0].run)),
    svg("text", { x: width, y: 128, "text-anchor": "end" }, when(nights.at(-1).run)));
}
