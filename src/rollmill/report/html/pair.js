// Draws a pair's two sides together.
function pathOf(task, sampleId) {
  return task.nodes.find((node) => node.sample_id === sampleId).path;
}

function pairName(task, pair) {
  return `${pair.pair_set}:${pathOf(task, pair.chosen_id)}:${pathOf(task, pair.rejected_id)}`;
}

function repliesOf(sample) {
  return sample.turns?.filter((turn) => turn.role === "assistant").map((turn) => turn.content) ?? [sample.text];
}

// The score that ranks the set comes first.
function scoresOf(sample, signal, score) {
  const others = sample.figures.filter((figure) => !figure.startsWith(`${signal} `));
  return [element("b", "", `${signal} ${score.toFixed(2)}`), ...others.map((figure) => ` · ${figure}`)];
}

function pairBody(task, pair) {
  const sides = [pair.chosen_id, pair.rejected_id].map((sampleId) => task.samples[sampleId]);
  const [chosen, rejected] = sides.map(repliesOf);
  const longer = chosen.length > rejected.length ? chosen : rejected;
  const replies = longer.map((_, nth) => differences(chosen[nth] ?? "", rejected[nth] ?? ""));
  const answers = differences(...sides.map((sample) => sample.answer ?? ""));
  const drawn = sides.map((sample, at) => {
    const path = pathOf(task, sample.sample_id);
    const reply = (nth) => (replies[nth][at].length ? replies[nth][at] : "(empty)");
    return element(
      "div",
      "side",
      element("p", "", element("b", "", at ? "Rejected " : "Chosen "), linkTo(viewOf(task, path), path), " ", badge(sample)),
      element("p", "scores", ...scoresOf(sample, pair.signal, at ? pair.rejected_score : pair.chosen_score)),
      ...(turnBlocks(sample, (_, nth) => reply(nth)) ?? [block("Reply", reply(0))]),
      sample.answer && block(answerTitle(task), answers[at]),
      resultBlock("Result", sample.result),
    );
  });
  const caption = `Pair ${pair.pair_id}. This set ranks by ${pair.signal}. What only one side says is highlighted.`;
  return [element("p", "quiet", caption), beside(...drawn)];
}

function pairRow(task, pair, more = () => []) {
  const heading =
    `${pair.pair_set}: ${pathOf(task, pair.chosen_id)} chosen over ${pathOf(task, pair.rejected_id)}, ` +
    `${pair.signal} ${pair.chosen_score.toFixed(2)} against ${pair.rejected_score.toFixed(2)}`;
  return fold("pair", [heading], () => [...pairBody(task, pair), ...more()]);
}

function pairList(rows) {
  return rows.length && element("div", "block", element("h5", "", "Pairs"), ...rows);
}
