// Draws one sample: its prompt, what it said, and how that was graded.
const explanations = new Map(data.explanations);

function badge(sample) {
  return element("span", "key", element("i", sample.outcome ?? "neutral"), sample.label);
}

function finding(verb, kind, detail) {
  const name = element("b", "", `${verb} `, element("code", "", kind), ". ");
  return element("p", "finding", name, ...coded(explanations.get(kind)), detail && element("code", "detail", detail));
}

function answerTitle(task) {
  return task.shown.answer_name.replace(/^./, (letter) => letter.toUpperCase());
}

function answerBlock(task, { answer, is_diff }) {
  const tones = { "+": "added", "-": "removed" };
  const lines = () => answer.trimEnd().split("\n").map((line) => element("span", tones[line[0]], `${line}\n`));
  return answer && block(answerTitle(task), is_diff ? lines() : answer);
}

function resultBlock(title, text) {
  return block(title, text, "observed result");
}

function otherGolds(task) {
  return task.shown.golds.slice(1).map((gold) => block("Also accepted", gold));
}

function goldBlock(task) {
  return block(`Gold ${task.shown.answer_name}`, task.shown.golds[0]) || block("Target", task.target);
}

// A wrong or doubted answer stands beside what was wanted.
function gradedBlocks(task, sample) {
  const answer = answerBlock(task, sample);
  const result = resultBlock("Result", sample.result);
  const isRight = sample.outcome === "correct";
  if (!sample.outcome || (isRight && !sample.findings.length)) return [answer, result];
  const gold = goldBlock(task);
  const looksRight = !isRight && sample.result && sample.result === task.shown.gold_result;
  return [
    beside(answer, gold && element("div", "", gold, ...otherGolds(task))),
    beside(result, resultBlock("Gold result", task.shown.gold_result)),
    looksRight && element("p", "quiet", "The results differ in something that these previews do not show."),
  ];
}

// `said` gives what to draw for the model's nth reply.
function turnBlocks(sample, said = (turn) => turn.content || "(empty)") {
  let replies = 0;
  return sample.turns?.flatMap((turn) => {
    if (turn.role === "assistant") return block("Model", said(turn, replies++));
    const observed = block(turn.name ? `Tool ${turn.name}` : "Environment", turn.content || "(empty)", "observed");
    return [observed, turn.mistake && finding("Mistake", turn.mistake)];
  });
}

function sampleBody(task, sample) {
  const messages = task.prompts[sample.group_id];
  const prompt = () => messages.map((each) => block(each.role, each.lines.map((at) => data.lines[at]).join("\n")));
  return [
    ...sample.flags.map((flag) => finding("Flagged", flag)),
    sample.fragile && finding("Right, but", "fragile"),
    messages.length && fold("prompt", ["Prompt"], prompt),
    ...(turnBlocks(sample) ?? [block("Reply", sample.text || "(empty)")]),
    ...gradedBlocks(task, sample),
    ...sample.judge_replies.map((reply) => block("Judge", reply, "observed")),
    ...sample.mistakes.map((kind) => finding("Mistake", kind)),
    element("p", "quiet", sample.sampling),
  ];
}
