// Draws one task and its tree. `marks` holds what the chosen count counted in it.
function shareLine(task, node, ...before) {
  return element("p", "quiet", ...before, copyButton(viewOf(task, node)));
}

function highlighted(row, isCounted) {
  if (isCounted) (row.querySelector("summary") ?? row).append(element("mark", "counted", "counted"));
  return row;
}

function nodeRow(task, node) {
  const name = [element("b", "", node.path), element("span", "", node.stage)];
  const sample = task.samples[node.sample_id];
  if (!sample) return element("div", "skipped", ...name, element("span", "", "skipped"));
  const pairs = task.pairs.filter((pair) => [pair.chosen_id, pair.rejected_id].includes(sample.sample_id));
  const shown = node.candidates.map((sampleId) => pathOf(task, sampleId));
  const figures = [
    shown.length && `${sample.choice ? `chose ${shown[sample.choice - 1]}` : "chose none"} of ${shown.join(", ")}`,
    ...sample.figures,
    pairs.length && counted(pairs.length, "pair"),
    ...sample.findings.map(spaced),
  ];
  const heading = [
    ...name,
    badge(sample),
    element("span", "quiet", figures.filter(Boolean).join(" · ")),
    element("code", "excerpt", sample.excerpt),
  ];
  const body = () => [
    ...sampleBody(task, sample),
    pairList(pairs.map((pair) => pairRow(task, pair))),
    shareLine(task, node.path),
  ];
  return addressed(fold("rollout", heading, body), task, node.path);
}

function treeOf(task, marks) {
  const branches = new Map([[null, element("div", "tree")]]);
  for (const node of task.nodes) {
    const isCounted = marks.includes(node.path) || marks.includes(node.sample_id);
    const branch = element("div", "branch", highlighted(nodeRow(task, node), isCounted));
    branches.set(node.path, branch);
    branches.get(node.parent).append(branch);
  }
  return branches.get(null);
}

function goldBlocks(task) {
  if (!task.dispute) {
    return [beside(goldBlock(task), resultBlock("Gold result", task.shown.gold_result)), ...otherGolds(task)];
  }
  const share = `${Math.round(100 * task.dispute.share)}% of the final answers agree on the result below`;
  return [
    element("p", "finding", element("b", "", "To review. "), `${share}, which is not the gold’s. Either may be wrong.`),
    ...gradedBlocks(task, task.samples[task.dispute.sample_id]),
  ];
}

function taskBody(task, marks, isChange) {
  const across = acrossRounds(task);
  if (across && isChange) unfold(across);
  const [kind, detail] = task.excluded?.split(/:(.*)/s) ?? [];
  const pairs = task.pairs.map((pair) => {
    const name = pairName(task, pair);
    const row = addressed(pairRow(task, pair, () => [shareLine(task, name)]), task, name);
    return highlighted(row, marks.includes(`${pair.chosen_id} ${pair.rejected_id}`));
  });
  const id = task.tree ? command("show", task.task_id, "--tree", task.tree) : element("code", "", task.task_id);
  return [
    shareLine(task, "", id, " · "),
    task.excluded && finding("Excluded", kind, detail?.trim()),
    ...task.flags.map((flag) => finding("Flagged", flag)),
    task.question.length > 160 && block("Question", task.question),
    block("Evidence", task.shown.hint),
    ...goldBlocks(task),
    across,
    treeOf(task, marks),
    pairList(pairs),
  ];
}

function taskRow(task, caseId) {
  const marks = Object.hasOwn(task.cases, caseId) ? task.cases[caseId] : null;
  const between = marks && data.cases[caseId].between;
  const traits = [treeLabels.get(task.tree) ?? task.split, task.shown.subject ?? task.family, task.difficulty, ...task.flags];
  const tone = task.accuracy === 1 ? "correct" : task.accuracy > 0 ? "wrong" : task.tree ? "error" : "neutral";
  const result = task.tree ? `${Math.round(100 * task.accuracy)}%` : task.excluded ? "excluded" : "not run";
  const heading = [
    element("span", "question", task.question.slice(0, 400) || task.task_id),
    element("span", "key", element("i", tone), between ? meansOf(task, between).map(scoreText).join(" → ") : result),
    element("span", "quiet", traits.filter(Boolean).join(" · ")),
  ];
  return addressed(fold("task", heading, () => taskBody(task, marks ?? [], between)), task);
}
