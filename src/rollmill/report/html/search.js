// Finds tasks by words in any order. Words in double quotes must stand together.
function plain(text) {
  const unaccented = text.replace(/[‘’‛ʼ′´]/g, "'").normalize("NFKD").replace(/[\u0300-\u036f]/g, "");
  return unaccented.toLowerCase().replace(/[“”„]/g, '"').replace(/\s+/g, " ");
}

// Its own flags, and the flags and mistakes of its samples.
function findingsOf(task) {
  return [...task.flags, ...Object.values(task.samples).flatMap((sample) => sample.findings)];
}

function searchable(task) {
  if (task.haystack) return task.haystack;
  const said = (each) => [each.text, each.answer, each.result, ...(each.turns ?? []).map((turn) => turn.content)];
  const findings = findingsOf(task).flatMap((kind) => [kind, spaced(kind)]);
  const own = [task.task_id, task.question, task.shown.hint, ...task.shown.golds, task.target, task.shown.subject, task.excluded];
  return (task.haystack = plain([...own, ...findings, ...Object.values(task.samples).flatMap(said)].join("\n")));
}

// Those whose question holds every word come first.
function search(tasks, query) {
  const terms = [...plain(query).matchAll(/"([^"]+)"|[^ "]+/g)].map((match) => match[1] ?? match[0]);
  if (!terms.length) return tasks;
  const holds = (text) => terms.every((term) => text.includes(term));
  const found = tasks.filter((task) => holds(searchable(task)));
  return [...new Set([...found.filter((task) => holds(plain(task.question))), ...found])];
}
