// Draws one sample: its prompt, what it said, and how that was graded.
const explanations = new Map(data.explanations);

function badge(sample) {
  const verdict = sample.verdict ? `says ${sample.verdict}` : "no verdict";
  const name = sample.outcome ? data.outcomes[sample.outcome] : verdict;
  return element("span", "key", element("i", sample.outcome ?? "neutral"), name);
}

function finding(verb, kind, detail) {
  const name = element("b", "", `${verb} `, element("code", "", kind), ". ");
  return element("p", "finding", name, explanations.get(kind), detail && element("code", "detail", detail));
}

function answerTitle(story) {
  return story.environment === "bash" ? "Patch" : story.gold_sql ? "SQL" : "Answer";
}

function answerBlock(story, answer) {
  const tones = { "+": "added", "-": "removed" };
  const lines = () => answer.trimEnd().split("\n").map((line) => element("span", tones[line[0]], `${line}\n`));
  return answer && block(answerTitle(story), story.environment === "bash" ? lines() : answer);
}

function resultBlock(title, text) {
  return block(title, text, "observed result");
}

function otherGolds(story) {
  return story.other_golds.map((gold) => block("Also accepted", gold));
}

function traitsOf(sample) {
  return [...sample.mistakes.map(spaced), sample.fragile && "fragile", ...sample.flags];
}

// A wrong or doubted answer stands beside what was wanted.
function gradedBlocks(story, sample) {
  const answer = answerBlock(story, sample.answer);
  const result = resultBlock("Result", sample.preview || sample.feedback);
  const isRight = sample.outcome === "correct";
  if (!sample.outcome || (isRight && !sample.fragile && !sample.flags.length)) return [answer, result];
  const gold = block("Gold SQL", story.gold_sql) || block("Target", story.target_json);
  const looksRight = !isRight && sample.preview && sample.preview === story.gold_result;
  return [
    beside(answer, gold && element("div", "", gold, ...otherGolds(story))),
    beside(result, resultBlock("Gold result", story.gold_result)),
    looksRight && element("p", "quiet", "The results differ in something that these previews do not show."),
  ];
}

function sampleBody(story, sample) {
  const messages = story.prompts[sample.group_id];
  const prompt = () => messages.map((each) => block(each.role, each.lines.map((at) => data.lines[at]).join("\n")));
  const turns = sample.turns?.map((turn) =>
    turn.role === "assistant" ? block("Model", turn.content) : block("Environment", turn.content, "observed"),
  );
  const tokens = sample.completion_tokens === null ? "" : `${sample.completion_tokens} tokens, `;
  return [
    ...sample.flags.map((flag) => finding("Flagged", flag)),
    sample.fragile && finding("Right, but", "fragile"),
    messages.length && fold("prompt", ["Prompt"], prompt),
    ...(turns ?? [block("Reply", sample.text || "(empty)")]),
    ...gradedBlocks(story, sample),
    ...sample.mistakes.map((kind) => finding("Mistake", kind)),
    element("p", "quiet", `${tokens}temperature ${sample.temperature}, finish reason: ${sample.finish_reason}`),
  ];
}
