// The list of tasks and its filters.
const PAGE = 20;
const TRAITS = ["family", "difficulty", "db_id"];
const byId = (id) => document.getElementById(id);
const samplesOf = (story) => Object.values(story.samples);
const treeLabels = new Map([...byId("filter-tree").options].map((option) => [option.value, option.dataset.label]));

const RESULTS = new Map([
  ["always right", (story) => story.accuracy === 1],
  ["sometimes right", (story) => story.accuracy > 0 && story.accuracy < 1],
  ["never right", (story) => story.accuracy === 0],
  ["made pairs", (story) => story.pairs.length > 0],
  ["flagged", (story) => story.flags.length > 0],
  ...Object.entries(data.outcomes)
    .filter(([outcome]) => outcome !== "correct")
    .map(([outcome, name]) => [`some ${name}`, (story) => samplesOf(story).some((each) => each.outcome === outcome)]),
]);

function searchable(story) {
  const said = (each) => [each.text, each.answer, each.feedback, ...(each.turns ?? []).map((turn) => turn.content)];
  const own = [story.task_id, story.question, story.evidence, story.gold_sql, story.target_json, story.db_id, ...story.flags];
  return (story.haystack ??= [...own, ...samplesOf(story).flatMap(said)].join("\n").toLowerCase());
}

function storyRow(story) {
  const traits = [treeLabels.get(story.tree), story.db_id ?? story.family, story.difficulty, ...story.flags];
  const tone = story.accuracy === 1 ? "correct" : story.accuracy > 0 ? "wrong" : "error";
  const heading = [
    element("span", "question", story.question.slice(0, 400)),
    element("span", "key", element("i", tone), `${Math.round(100 * story.accuracy)}%`),
    element("span", "quiet", traits.filter(Boolean).join(" · ")),
  ];
  return fold("story", heading, () => storyBody(story));
}

let matching = [];

function showMore() {
  const list = byId("stories");
  list.append(...matching.slice(list.children.length, list.children.length + PAGE).map(storyRow));
  byId("more").hidden = list.children.length >= matching.length;
}

function applyFilters() {
  const phrase = byId("search").value.trim().toLowerCase();
  const passes = RESULTS.get(byId("filter-result").value) ?? (() => true);
  const chosen = ["tree", ...TRAITS].map((trait) => [trait, byId(`filter-${trait}`).value]);
  matching = data.stories.filter(
    (story) =>
      chosen.every(([trait, value]) => !value || story[trait] === value) &&
      passes(story) &&
      (!phrase || searchable(story).includes(phrase)),
  );
  byId("matches").textContent = `${matching.length} of ${data.stories.length} match`;
  byId("stories").replaceChildren();
  showMore();
}

function offer(select, values) {
  select.append(...values.map((value) => new Option(value, value)));
  select.hidden = values.length < 2;
}

function showStages() {
  for (const panel of document.querySelectorAll("[data-tree]")) {
    panel.hidden = panel.dataset.tree !== byId("stages-tree").value;
  }
}

offer(byId("filter-result"), [...RESULTS.keys()].filter((name) => data.stories.some(RESULTS.get(name))));
for (const trait of TRAITS) {
  offer(byId(`filter-${trait}`), [...new Set(data.stories.map((story) => story[trait]))].filter(Boolean).sort());
}
document.querySelector(".filters").addEventListener("input", applyFilters);
byId("more").addEventListener("click", showMore);
byId("stages-tree").addEventListener("input", showStages);
showStages();
applyFilters();
