// What the ledger says of each case: its status, whether it fits the filters, and its history.
const { ledger } = matrix;
function remembered(compute) {
  const known = new Map();
  return (key) => {
    if (!known.has(key)) known.set(key, compute(key));
    return known.get(key);
  };
}
const range = ([start, stop]) => Array.from({ length: stop - start }, (_, step) => start + step);
const members = remembered((set) => new Set(ledger.sets[set].flatMap(range)));
const caseId = (number) => ledger.cases[number][1];
const caseNumbers = new Map(ledger.cases.map(([, id], number) => [id, number]));
const byRow = matrix.rows.map(() => []);
ledger.cases.forEach(([row], number) => byRow[row].push(number));
const casesOf = (rows) => rows.flatMap((row) => byRow[row]);

// A case has several statuses where its cards disagree.
const statusesOf = (column, number) =>
  Object.keys(column.results).filter((status) => members(column.results[status]).has(number));
const nightsOn = (column) => matrix.histories[column.history].filter((night) => matrix.columns[night.column] === column);

// Each case's findings in any run of a column, even those that are mended by now.
const findingsOf = remembered((column) => {
  const found = new Map();
  const visits = nightsOn(column).flatMap((night) => night.visits);
  for (const index of unique(visits.flatMap((visit) => visit.findings))) {
    const finding = ledger.findings[index];
    for (const number of members(finding.cases)) found.set(number, [...(found.get(number) ?? []), finding]);
  }
  return found;
});
const entriesOf = remembered((column) =>
  Map.groupBy(column.cells.flatMap((cell) => cell?.cases ?? []), (entry) => caseNumbers.get(entry.case.id)));

const simple = (text) => text.toLowerCase().replace(/[_-]/g, " ");
const wordsOf = (text = "") => simple(text).split(/\s+/).filter(Boolean);
const names = ledger.cases.map(([row, id]) => simple([id, ...Object.values(matrix.rows[row])].join(" ")));
const accountsOf = remembered((column) => remembered((number) => simple([
  (findingsOf(column).get(number) ?? []).map((finding) => [finding.status, finding.cause, finding.diagnosis]),
  (entriesOf(column).get(number) ?? []).map(({ case: result }) =>
    [result.message, result.rule, result.diagnosis?.cause, Object.keys(result.kernels ?? {})]),
].join(" "))));

// The cases of these rows that ran in a column and fit the search and the status filter.
function matching(rows, column, { text, status }) {
  const words = wordsOf(text);
  const account = accountsOf(column);
  const sets = Object.keys(column.results).filter((each) => !status || family(each) === status)
    .map((each) => members(column.results[each]));
  return casesOf(rows).filter((number) => sets.some((set) => set.has(number)) &&
    words.every((word) => names[number].includes(word) || account(number).includes(word)));
}

// For each card of a column, its visits on any stack, oldest first.
const tracksOf = remembered((column) => {
  const visits = matrix.histories[column.history].toReversed()
    .flatMap((night) => night.visits.map((visit) => ({ ...visit, night })));
  const tracks = [...Map.groupBy(visits, (visit) => visit.card).values()];
  return tracks.filter((track) => track.some(({ night }) => matrix.columns[night.column] === column));
});

// How some cases stood on one card after each run of any of them. Only a case that runs again is mended.
function replay(track, numbers) {
  const within = remembered((set) => numbers.filter((number) => members(set).has(number)));
  const standing = new Map(); // The finding of each case that did not pass when it last ran.
  const seen = new Set();
  const broken = new Set(); // The cases that have failed, and not passed since.
  const steps = [];
  let { catalogue } = track[0];
  let retired = 0;
  for (const visit of track) {
    if (visit.catalogue !== catalogue && members(visit.catalogue).size) {
      for (const number of within(catalogue).filter((each) => !members(visit.catalogue).has(each))) {
        seen.delete(number);
        retired += standing.delete(number);
      }
      catalogue = visit.catalogue;
    }
    const ran = within(visit.ran);
    if (!ran.length) continue;
    for (const number of ran) {
      seen.add(number);
      standing.delete(number);
    }
    for (const finding of visit.findings.map((index) => ledger.findings[index])) {
      for (const number of within(finding.cases)) standing.set(number, finding);
    }
    for (const number of broken) if (!standing.has(number)) broken.delete(number);
    for (const [number, finding] of standing) if (FAILURES.includes(finding.status)) broken.add(number);
    const findings = [...standing.values()];
    // A pass outranks a documented limit, but to decline a case that failed is no mend.
    const passes = standing.size < seen.size && !broken.size;
    const status = worstOf([...findings.map((finding) => finding.status), passes && "passed"]);
    const wrong = findings.filter((finding) => family(finding.status) === family(status));
    const causes = unique(wrong.map((finding) => finding.cause));
    steps.push({ night: visit.night, status, causes, wrong: wrong.length, ran: ran.length, known: seen.size, retired });
    retired = 0;
  }
  return steps;
}

// The worst of a column's cards after each run, up to the last that each had on its stack.
function standings(column, numbers) {
  const steps = tracksOf(column).flatMap((track, card) => {
    const its = replay(track, numbers);
    const last = its.findLastIndex(({ night }) => matrix.columns[night.column] === column);
    return its.slice(0, last + 1).map((step) => ({ ...step, card }));
  });
  const latest = []; // By card.
  const after = new Map();
  for (const { card, status, night } of steps.sort((one, other) => other.night.run - one.night.run)) {
    latest[card] = status;
    after.set(night.run, worstOf(latest));
  }
  return [...after.values()];
}

// One lane for the cards of a host that have the same history.
function lanes(column, numbers) {
  const all = tracksOf(column).map((track) => ({ card: ledger.cards[track[0].card], steps: replay(track, numbers) }));
  const story = ({ steps }) => JSON.stringify(steps.map((step) => ({ ...step, night: step.night.run })));
  const alike = [...Map.groupBy(all.filter(({ steps }) => steps.length), story).values()];
  const rank = ({ steps }) => ORDER.indexOf(steps.at(-1).status);
  return alike.map((group) => ({ cards: group.map(({ card }) => card), steps: group[0].steps }))
    .sort((one, other) => rank(one) - rank(other));
}
