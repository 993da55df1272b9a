// Draws a pair's two sides together.
function pathOf(task, sampleId) {
  return task.nodes.find((node) => node.sample_id === sampleId).path;
}

function pairName(task, pair) {
  return `${pair.pair_set}:${pathOf(task, pair.chosen_id)}:${pathOf(task, pair.rejected_id)}`;
}

function written(sample) {
  const replies = sample.turns?.filter((turn) => turn.role === "assistant").map((turn) => turn.content);
  return replies?.join("\n\n") ?? sample.text;
}

function pairBody(task, pair) {
  const sides = [pair.chosen_id, pair.rejected_id].map((sampleId) => task.samples[sampleId]);
  const [replies, answers] = [written, (sample) => sample.answer ?? ""].map((text) => differences(...sides.map(text)));
  const drawn = sides.map((sample, at) => {
    const path = pathOf(task, sample.sample_id);
    return element(
      "div",
      "side",
      element("p", "", element("b", "", at ? "Rejected " : "Chosen "), linkTo(viewOf(task, path), path), " ", badge(sample)),
      block("Reply", replies[at].length ? replies[at] : "(empty)"),
      sample.answer && block(answerTitle(task), answers[at]),
      resultBlock("Result", sample.result),
    );
  });
  return [element("p", "quiet", "What only one side says is highlighted."), beside(...drawn)];
}

function pairRow(task, pair, more = () => []) {
  const heading =
    `${pair.pair_set}: ${pathOf(task, pair.chosen_id)} chosen over ${pathOf(task, pair.rejected_id)}, ` +
    `margin ${pair.margin.toFixed(2)}`;
  return fold("pair", [heading], () => [...pairBody(task, pair), ...more()]);
}

function pairList(rows) {
  return rows.length && element("div", "block", element("h5", "", "Pairs"), ...rows);
}
