// Draws one task and its tree. `marks` holds what the chosen count counted in it.
function shareLine(story, node, ...before) {
  return element("p", "quiet", ...before, linkTo(viewOf(story, node), "Link"));
}

function highlighted(row, isCounted) {
  if (isCounted) (row.querySelector("summary") ?? row).append(element("mark", "counted", "counted"));
  return row;
}

function placeRow(story, place) {
  const name = [element("b", "", place.path), element("span", "", place.stage)];
  const sample = story.samples[place.sample_id];
  if (!sample) return element("div", "skipped", ...name, element("span", "", "skipped"));
  const pairs = story.pairs.filter((pair) => [pair.chosen_id, pair.rejected_id].includes(sample.sample_id));
  const shown = place.candidates.map((sampleId) => pathOf(story, sampleId));
  const figures = [
    shown.length && `${sample.choice ? `chose ${shown[sample.choice - 1]}` : "chose none"} of ${shown.join(", ")}`,
    sample.reward !== null && `reward ${sample.reward.toFixed(2)}`,
    sample.extra ? "extra" : !shown.length && `value ${sample.value.toFixed(2)}`,
    pairs.length && counted(pairs.length, "pair"),
    ...traitsOf(sample),
  ];
  const heading = [
    ...name,
    badge(sample),
    element("span", "quiet", figures.filter(Boolean).join(" · ")),
    element("code", "excerpt", (sample.answer || sample.text).slice(0, 300)),
  ];
  const body = () => [
    ...sampleBody(story, sample),
    pairList(pairs.map((pair) => pairRow(story, pair))),
    shareLine(story, place.path),
  ];
  return addressed(fold("rollout", heading, body), story, place.path);
}

function treeOf(story, marks) {
  const branches = new Map([[null, element("div", "tree")]]);
  for (const place of story.places) {
    const isCounted = marks.includes(place.path) || marks.includes(place.sample_id);
    const branch = element("div", "branch", highlighted(placeRow(story, place), isCounted));
    branches.set(place.path, branch);
    branches.get(place.parent).append(branch);
  }
  return branches.get(null);
}

function goldBlocks(story) {
  if (!story.dispute) {
    const gold = beside(block("Gold SQL", story.gold_sql), resultBlock("Gold result", story.gold_result));
    return [gold, ...otherGolds(story), block("Target", story.target_json)];
  }
  const share = `${Math.round(100 * story.dispute.share)}% of the final answers agree on the result below`;
  return [
    element("p", "finding", element("b", "", "To review. "), `${share}, which is not the gold’s. Either may be wrong.`),
    ...gradedBlocks(story, story.samples[story.dispute.sample_id]),
  ];
}

function storyBody(story, marks) {
  const [kind, detail] = story.excluded?.split(/:(.*)/s) ?? [];
  const pairs = story.pairs.map((pair) => {
    const name = pairName(story, pair);
    const row = addressed(pairRow(story, pair, () => [shareLine(story, name)]), story, name);
    return highlighted(row, marks.includes(`${pair.chosen_id} ${pair.rejected_id}`));
  });
  const id = story.tree ? command("show", story.task_id, "--tree", story.tree) : element("code", "", story.task_id);
  return [
    shareLine(story, "", id, " · "),
    story.excluded && finding("Excluded", kind, detail?.trim()),
    ...story.flags.map((flag) => finding("Flagged", flag)),
    story.question.length > 160 && block("Question", story.question),
    block("Evidence", story.evidence),
    ...goldBlocks(story),
    treeOf(story, marks),
    pairList(pairs),
  ];
}

function storyRow(story, treeLabel, marks) {
  const traits = [treeLabel ?? story.split, story.db_id ?? story.family, story.difficulty, ...story.flags];
  const tone = story.accuracy === 1 ? "correct" : story.accuracy > 0 ? "wrong" : story.tree ? "error" : "neutral";
  const result = story.tree ? `${Math.round(100 * story.accuracy)}%` : story.excluded ? "excluded" : "not run";
  const heading = [
    element("span", "question", story.question.slice(0, 400) || story.task_id),
    element("span", "key", element("i", tone), result),
    element("span", "quiet", traits.filter(Boolean).join(" · ")),
  ];
  return addressed(fold("story", heading, () => storyBody(story, marks)), story);
}
