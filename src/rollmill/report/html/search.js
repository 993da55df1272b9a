// Finds tasks by words in any order. Words in double quotes must stand together.
function plain(text) {
  const unaccented = text.replace(/[‘’‛ʼ′´]/g, "'").normalize("NFKD").replace(/[\u0300-\u036f]/g, "");
  return unaccented.toLowerCase().replace(/[“”„]/g, '"').replace(/\s+/g, " ");
}

function searchable(task) {
  if (task.haystack) return task.haystack;
  const said = (each) => [each.text, each.answer, each.result, ...each.flags, ...(each.turns ?? []).map((turn) => turn.content)];
  const own = [task.task_id, task.question, task.shown.hint, ...task.shown.golds, task.target, task.shown.subject, task.excluded];
  return (task.haystack = plain([...own, ...task.flags, ...Object.values(task.samples).flatMap(said)].join("\n")));
}

// Those whose question holds every word come first.
function search(tasks, query) {
  const terms = [...plain(query).matchAll(/"([^"]+)"|[^ "]+/g)].map((match) => match[1] ?? match[0]);
  if (!terms.length) return tasks;
  const holds = (text) => terms.every((term) => text.includes(term));
  const found = tasks.filter((task) => holds(searchable(task)));
  return [...new Set([...found.filter((task) => holds(plain(task.question))), ...found])];
}
