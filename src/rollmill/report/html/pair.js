// Draws a pair's two sides together.
function pathOf(story, sampleId) {
  return story.places.find((place) => place.sample_id === sampleId).path;
}

function pairName(story, pair) {
  return `${pair.pair_set}:${pathOf(story, pair.chosen_id)}:${pathOf(story, pair.rejected_id)}`;
}

function written(sample) {
  const replies = sample.turns?.filter((turn) => turn.role === "assistant").map((turn) => turn.content);
  return replies?.join("\n\n") ?? sample.text;
}

function pairBody(story, pair) {
  const sides = [pair.chosen_id, pair.rejected_id].map((sampleId) => story.samples[sampleId]);
  const [replies, answers] = [written, (sample) => sample.answer ?? ""].map((text) => differences(...sides.map(text)));
  const drawn = sides.map((sample, at) => {
    const path = pathOf(story, sample.sample_id);
    return element(
      "div",
      "side",
      element("p", "", element("b", "", at ? "Rejected " : "Chosen "), linkTo(viewOf(story, path), path), " ", badge(sample)),
      block("Reply", replies[at].length ? replies[at] : "(empty)"),
      sample.answer && block(answerTitle(story), answers[at]),
      resultBlock("Result", sample.preview || sample.feedback),
    );
  });
  return [element("p", "quiet", "What only one side says is highlighted."), beside(...drawn)];
}

function pairRow(story, pair, more = () => []) {
  const heading =
    `${pair.pair_set}: ${pathOf(story, pair.chosen_id)} chosen over ${pathOf(story, pair.rejected_id)}, ` +
    `margin ${pair.margin.toFixed(2)}`;
  return fold("pair", [heading], () => [...pairBody(story, pair), ...more()]);
}

function pairList(rows) {
  return rows.length && element("div", "block", element("h5", "", "Pairs"), ...rows);
}
