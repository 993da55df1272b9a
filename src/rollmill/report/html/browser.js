// The list of tasks, its filters, and what it says of the count that led there.
const PAGE = 20;
const TRAITS = ["family", "difficulty", "db_id"];
const FILTERS = [...document.querySelectorAll(".filters [name]")];
const cases = new Map(Object.entries(data.cases));
const samplesOf = (story) => Object.values(story.samples);
const treeLabels = new Map([...byId("filter-tree").options].map((option) => [option.value, option.dataset.label]));

const RESULTS = new Map([
  ["always right", (story) => story.accuracy === 1],
  ["sometimes right", (story) => story.accuracy > 0 && story.accuracy < 1],
  ["never right", (story) => story.accuracy === 0],
  ["made pairs", (story) => story.pairs.length > 0],
  ["flagged", (story) => story.flags.length > 0],
  ["excluded", (story) => story.excluded],
  ...Object.entries(data.outcomes)
    .filter(([outcome]) => outcome !== "correct")
    .map(([outcome, name]) => [`some ${name}`, (story) => samplesOf(story).some((each) => each.outcome === outcome)]),
]);

const rows = new Map(); // kept while the reader filters, so that what is open stays open
let matching = [];

function rowOf(story) {
  if (!rows.has(story)) rows.set(story, storyRow(story, treeLabels.get(story.tree), story.cases[readAddress().case] ?? []));
  return rows.get(story);
}

function showFirst(count) {
  const list = byId("stories");
  list.append(...matching.slice(list.children.length, count).map(rowOf));
  byId("more").hidden = count >= matching.length;
}

function showMore() {
  const shown = byId("stories").children.length;
  showFirst(shown + PAGE);
  rowOf(matching[shown]).firstChild.focus();
}

function caseParts(caseId, held) {
  const chosen = cases.get(caseId);
  const clear = Object.assign(element("a", "", "Show all tasks"), { href: "#tasks?" });
  if (!chosen) return [element("p", "", "This report has no such count. ", clear)];
  const tasks = counted(chosen.tasks, "task");
  const query = `SELECT DISTINCT task_id FROM cases WHERE case_id = '${caseId.replaceAll("'", "''")}'`;
  return [
    element("p", "", element("b", "", chosen.title), `: ${chosen.count === tasks ? tasks : `${chosen.count} in ${tasks}`}. `, clear),
    chosen.explanation && element("p", "", chosen.explanation),
    held < chosen.tasks &&
      element("p", "", `This page holds ${held} of the ${tasks}. To list them all: `, command("sql", query, "--format", "csv")),
  ];
}

// Returns the row of the task that the address names, if it is in the list.
function showList(view) {
  const behind = data.stories.filter((story) => !view.case || Object.hasOwn(story.cases, view.case));
  const passes = RESULTS.get(view.result) ?? (() => true);
  const has = (story) => ["tree", ...TRAITS].every((trait) => !view[trait] || story[trait] === view[trait]);
  matching = search(behind.filter(has).filter(passes), view.search ?? "");
  const isNamed = (story) => story.task_id === view.task && story.tree === (view.of ?? "");
  const at = matching.findIndex(isNamed);
  const show = command("show", view.task ?? "", ...(view.of ? ["--tree", view.of] : []));
  const notices = [
    ...(view.case ? caseParts(view.case, behind.length) : []),
    view.task && !data.stories.some(isNamed) && element("p", "", "This page does not hold the linked task. Try ", show),
  ];
  byId("case").replaceChildren(...notices.filter(Boolean));
  byId("matches").textContent = `${matching.length} of ${behind.length} match`;
  byId("stories").replaceChildren();
  showFirst(Math.max(PAGE, at + 1));
  return at >= 0 ? rowOf(matching[at]) : null;
}

// Returns the task or the node that it opened.
function showTasks(view) {
  for (const filter of FILTERS) filter.value = view[filter.name] ?? "";
  rows.clear();
  const row = showList(view);
  if (!row) return null;
  unfold(row);
  const node = [...row.querySelectorAll("[data-node]")].find((each) => each.dataset.node === view.node);
  if (node) unfold(node);
  return node ?? row;
}

function offer(select, values) {
  select.append(...values.map((value) => new Option(value, value)));
  select.hidden = values.length < 2;
}

offer(byId("filter-result"), [...RESULTS.keys()].filter((name) => data.stories.some(RESULTS.get(name))));
for (const trait of TRAITS) {
  offer(byId(`filter-${trait}`), [...new Set(data.stories.map((story) => story[trait]))].filter(Boolean).sort());
}
document.querySelector(".filters").addEventListener("input", ({ target }) => {
  amendAddress({ section: "tasks", [target.name]: target.value });
  showList(readAddress());
});
byId("more").addEventListener("click", showMore);
