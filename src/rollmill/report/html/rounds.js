// One task across rounds, arms and seeds.
const treeLabels = new Map([...byId("filter-tree").options].map((option) => [option.value, option.dataset.label]));
const keyOf = (task) => `${task.tree} ${task.task_id}`;
const held = new Map(data.tasks.map((task) => [keyOf(task), task]));
const scoreText = (score) => (data.by_reward ? score.toFixed(2) : `${Math.round(100 * score)}%`);

function standingsOf(task) {
  return (Object.hasOwn(data.standings, task.task_id) ? data.standings[task.task_id] : []).map(
    ([tree, accuracy, reward, outcome, line]) => ({ tree, score: data.by_reward ? reward : accuracy, outcome, line }),
  );
}

// Its score in each of two trees, as a mean over their seeds.
function meansOf(task, between) {
  return between.map((pooled) => {
    const seeds = standingsOf(task).filter(({ tree }) => tree.replace(/\.seed\d+\//, "/") === pooled);
    return seeds.reduce((sum, { score }) => sum + score, 0) / seeds.length;
  });
}

function acrossRounds(task) {
  const standings = standingsOf(task);
  const twinIn = (tree) => held.get(keyOf({ ...task, tree }));
  const rows = standings.map(({ tree, score, outcome, line }) => {
    const label = treeLabels.get(tree);
    const name = tree === task.tree ? element("b", "", label) : twinIn(tree) ? linkTo(viewOf(twinIn(tree)), label) : label;
    const result = element("span", "key", element("i", outcome ?? "neutral"), scoreText(score));
    result.title = data.outcomes[outcome] ?? "";
    return element("div", "standing", element("span", "", name), result, element("code", "", data.lines[line]));
  });
  const absent = standings.find(({ tree }) => !twinIn(tree));
  const rest = absent && ["This page holds only the linked ones. Open another as in ", command("show", task.task_id, "--tree", absent.tree)];
  const caption = element("p", "quiet", "Each score, with the answer that was chosen or most common. ", ...(rest ?? []));
  return rows.length && fold("across", ["Across rounds"], () => [...rows, caption]);
}
