// The list of tasks, its filters, and what it says of the count that led there.
const PAGE = 20;
const TRAITS = ["family", "difficulty", "subject"];
const FILTERS = [...document.querySelectorAll(".filters [name]")];
const cases = new Map(Object.entries(data.cases));
const traitOf = (task, trait) => task[trait] ?? task.shown[trait];
const samplesOf = (task) => Object.values(task.samples);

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
  if (!rows.has(task)) rows.set(task, taskRow(task, readAddress().case));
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

function caseParts(caseId, count) {
  const chosen = cases.get(caseId);
  const clear = Object.assign(element("a", "", "Show all tasks"), { href: "#tasks?" });
  if (!chosen) return [element("p", "", "This report has no such count. ", clear)];
  const tasks = counted(chosen.tasks, "task");
  const query = `SELECT DISTINCT task_id FROM cases WHERE case_id = '${caseId.replaceAll("'", "''")}'`;
  return [
    element("p", "", element("b", "", chosen.title), `: ${chosen.count === tasks ? tasks : `${chosen.count} in ${tasks}`}. `, clear),
    chosen.explanation && element("p", "", ...coded(chosen.explanation)),
    count < chosen.tasks &&
      element("p", "", `This page holds ${count} of the ${tasks}. To list them all: `, command("sql", query, "--format", "csv")),
  ];
}

// Without `of`, an address means the task's last rollouts, sampled ones if there are any, as `rollmill show` does.
function namedTask({ task: taskId, of }) {
  const own = data.tasks.filter((task) => task.task_id === taskId && (!of || task.tree === of));
  return own.findLast((task) => !task.tree.endsWith(".greedy")) ?? own.at(-1);
}

// The `kept` tasks are listed even where the filters leave them out, and at least `count` rows are drawn.
function showList(view, kept = [], count = 0) {
  const behind = data.tasks.filter((task) => !view.case || Object.hasOwn(task.cases, view.case));
  const passes = RESULTS.get(view.result) ?? (() => true);
  const has = (task) => ["tree", ...TRAITS].every((trait) => !view[trait] || traitOf(task, trait) === view[trait]);
  const isMarked = (task) => !view.flag || findingsOf(task).includes(view.flag);
  const between = cases.get(view.case)?.between;
  const change = (task) => Math.abs(meansOf(task, between).reduce((before, after) => after - before));
  if (between) behind.sort((one, other) => change(other) - change(one));
  matching = search(behind.filter(has).filter(passes).filter(isMarked), view.search ?? "");
  byId("matches").textContent = `${matching.length} of ${behind.length} match`;
  for (const task of kept) {
    if (!matching.includes(task)) matching.splice(matching.findLastIndex((each) => each.task_id === task.task_id) + 1, 0, task);
  }
  const show = command("show", view.task ?? "", ...(view.of ? ["--tree", view.of] : []));
  const notices = [
    ...(view.case ? caseParts(view.case, behind.length) : []),
    view.task && !namedTask(view) && element("p", "", "This page does not hold the linked task. Try ", show),
  ];
  byId("case").replaceChildren(...notices.filter(Boolean));
  byId("task-list").replaceChildren();
  showFirst(Math.max(PAGE, count, ...kept.map((task) => matching.indexOf(task) + 1)));
}

// What the address does not say of the list: how long it is, and all that is open in it.
function listState() {
  const count = byId("task-list").children.length;
  const open = matching.slice(0, count).map((task) => [keyOf(task), openFolds(rowOf(task))]);
  return { count, open: open.filter(([, folds]) => folds) };
}

// Returns the task or the node that the address names.
function showTasks(view, state) {
  for (const filter of FILTERS) filter.value = view[filter.name] ?? "";
  rows.clear();
  const named = namedTask(view);
  const open = (state?.open ?? []).filter(([key]) => held.has(key));
  showList(view, [...open.map(([key]) => held.get(key)), named].filter(Boolean), state?.count ?? 0);
  for (const [key, folds] of open) reopen(rowOf(held.get(key)), folds);
  if (!named) return null;
  const row = rowOf(named);
  unfold(row);
  const node = [...row.querySelectorAll("[data-node]")].find((each) => each.dataset.node === view.node);
  if (node) unfold(node);
  return node ?? row;
}

// One value is no choice where every task has it.
function offer(select, values, fewest = 2) {
  select.append(...values.map((value) => new Option(value, value)));
  select.hidden = values.length < fewest;
}

offer(byId("filter-result"), [...RESULTS.keys()].filter((name) => data.tasks.some(RESULTS.get(name))));
offer(byId("filter-flag"), [...new Set(data.tasks.flatMap(findingsOf))].sort(), 1);
for (const trait of TRAITS) {
  offer(byId(`filter-${trait}`), [...new Set(data.tasks.map((task) => traitOf(task, trait)))].filter(Boolean).sort());
}
document.querySelector(".filters").addEventListener("input", ({ target }) => {
  amendAddress({ section: "tasks", [target.name]: target.value });
  showList(readAddress());
  if (!matching.includes(namedTask(readAddress()))) amendAddress({ task: "", of: "", node: "" });
});
byId("more").addEventListener("click", showMore);
