// The list of tasks, its filters, and what it says of the count that led there.
const PAGE = 20;
const TRAITS = ["family", "difficulty", "subject"];
const FILTERS = [...document.querySelectorAll(".filters [name]")];
const cases = new Map(Object.entries(data.cases));
const traitOf = (task, trait) => task[trait] ?? task.shown[trait];
const samplesOf = (task) => Object.values(task.samples);
const treeLabels = new Map([...byId("filter-tree").options].map((option) => [option.value, option.dataset.label]));

const RESULTS = new Map([
  ["always right", (task) => task.accuracy === 1],
  ["sometimes right", (task) => task.accuracy > 0 && task.accuracy < 1],
  ["never right", (task) => task.accuracy === 0],
  ["made pairs", (task) => task.pairs.length > 0],
  ["flagged", (task) => task.flags.length > 0],
  ["excluded", (task) => task.excluded],
  ...Object.entries(data.outcomes)
    .filter(([outcome]) => outcome !== "correct")
    .map(([outcome, name]) => [`some ${name}`, (task) => samplesOf(task).some((each) => each.outcome === outcome)]),
]);

const rows = new Map(); // kept while the reader filters, so that what is open stays open
let matching = [];

function rowOf(task) {
  if (!rows.has(task)) rows.set(task, taskRow(task, treeLabels.get(task.tree), task.cases[readAddress().case] ?? []));
  return rows.get(task);
}

function showFirst(count) {
  const list = byId("task-list");
  list.append(...matching.slice(list.children.length, count).map(rowOf));
  byId("more").hidden = count >= matching.length;
}

function showMore() {
  const shown = byId("task-list").children.length;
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
  const behind = data.tasks.filter((task) => !view.case || Object.hasOwn(task.cases, view.case));
  const passes = RESULTS.get(view.result) ?? (() => true);
  const has = (task) => ["tree", ...TRAITS].every((trait) => !view[trait] || traitOf(task, trait) === view[trait]);
  matching = search(behind.filter(has).filter(passes), view.search ?? "");
  const isNamed = (task) => task.task_id === view.task && task.tree === (view.of ?? "");
  const at = matching.findIndex(isNamed);
  const show = command("show", view.task ?? "", ...(view.of ? ["--tree", view.of] : []));
  const notices = [
    ...(view.case ? caseParts(view.case, behind.length) : []),
    view.task && !data.tasks.some(isNamed) && element("p", "", "This page does not hold the linked task. Try ", show),
  ];
  byId("case").replaceChildren(...notices.filter(Boolean));
  byId("matches").textContent = `${matching.length} of ${behind.length} match`;
  byId("task-list").replaceChildren();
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

offer(byId("filter-result"), [...RESULTS.keys()].filter((name) => data.tasks.some(RESULTS.get(name))));
for (const trait of TRAITS) {
  offer(byId(`filter-${trait}`), [...new Set(data.tasks.map((task) => traitOf(task, trait)))].filter(Boolean).sort());
}
document.querySelector(".filters").addEventListener("input", ({ target }) => {
  amendAddress({ section: "tasks", [target.name]: target.value });
  showList(readAddress());
});
byId("more").addEventListener("click", showMore);
