// Draws one task. Text only ever enters the page as text nodes.
const data = JSON.parse(document.getElementById("embedded").textContent);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// Its body is built when first opened, so long lists and wide trees stay quick.
function fold(className, heading, body) {
  const details = element("details", className, element("summary", "", ...heading));
  details.addEventListener("toggle", () => details.append(element("div", "body", ...body())), { once: true });
  return details;
}

function block(title, text, className = "") {
  return text && element("div", "block", element("h5", "", title), element("pre", className, text));
}

function patchBlock(patch) {
  const tones = { "+": "added", "-": "removed" };
  const lines = patch.trimEnd().split("\n").map((line) => element("span", tones[line[0]], `${line}\n`));
  const shown = block("Patch", " ");
  shown.lastChild.replaceChildren(...lines);
  return shown;
}

function badge(sample) {
  const verdict = sample.verdict ? `says ${sample.verdict}` : "no verdict";
  const name = sample.outcome ? data.outcomes[sample.outcome] : verdict;
  return element("span", "key", element("i", sample.outcome ?? "neutral"), name);
}

function pathOf(story, sampleId) {
  return story.places.find((place) => place.sample_id === sampleId).path;
}

function pairList(story, pairs) {
  const describe = (pair) =>
    `${pair.pair_set}: ${pathOf(story, pair.chosen_id)} chosen over ${pathOf(story, pair.rejected_id)}, ` +
    `margin ${pair.margin.toFixed(2)}`;
  const items = pairs.map((pair) => element("li", "", describe(pair)));
  return items.length && element("div", "block pairs", element("h5", "", "Pairs"), element("ul", "", ...items));
}

function pairsOf(story, sample) {
  return story.pairs.filter((pair) => [pair.chosen_id, pair.rejected_id].includes(sample.sample_id));
}

function sampleBody(story, sample) {
  const messages = story.prompts[sample.group_id];
  const prompt = () => messages.map((each) => block(each.role, each.lines.map((at) => data.lines[at]).join("\n")));
  const turns = sample.turns?.map((turn) =>
    turn.role === "assistant" ? block("Model", turn.content) : block("Environment", turn.content, "observed"),
  );
  const tokens = sample.completion_tokens === null ? "" : `${sample.completion_tokens} tokens, `;
  return [
    messages.length && fold("prompt", ["Prompt"], prompt),
    ...(turns ?? [block("Reply", sample.text || "(empty)")]),
    sample.answer && (story.environment === "bash" ? patchBlock(sample.answer) : block(story.gold_sql ? "SQL" : "Answer", sample.answer)),
    block("Result", sample.preview || sample.feedback, "observed result"),
    pairList(story, pairsOf(story, sample)),
    element("p", "quiet", `${tokens}temperature ${sample.temperature}, finish reason: ${sample.finish_reason}`),
  ];
}

function placeRow(story, place) {
  const name = [element("b", "", place.path), element("span", "", place.stage)];
  const sample = story.samples[place.sample_id];
  if (!sample) return element("div", "skipped", ...name, element("span", "", "skipped"));
  const pairs = pairsOf(story, sample).length;
  const figures = [
    sample.reward !== null && `reward ${sample.reward.toFixed(2)}`,
    sample.extra ? "extra" : `value ${sample.value.toFixed(2)}`,
    pairs && `${pairs} pair${pairs > 1 ? "s" : ""}`,
  ];
  const heading = [
    ...name,
    badge(sample),
    element("span", "quiet", figures.filter(Boolean).join(" · ")),
    element("code", "excerpt", (sample.answer || sample.text).slice(0, 300)),
  ];
  return fold("rollout", heading, () => sampleBody(story, sample));
}

function shellWord(text) {
  return /^[\w./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

function storyBody(story) {
  const branches = new Map([[null, element("div", "tree")]]);
  for (const place of story.places) {
    const branch = element("div", "branch", placeRow(story, place));
    branches.set(place.path, branch);
    branches.get(place.parent).append(branch);
  }
  return [
    element("p", "quiet", element("code", "", `rollmill show ${shellWord(story.task_id)} --tree ${story.tree}`)),
    story.question.length > 160 && block("Question", story.question),
    block("Evidence", story.evidence),
    block("Gold SQL", story.gold_sql),
    block("Target", story.target_json),
    branches.get(null),
    pairList(story, story.pairs),
  ];
}
