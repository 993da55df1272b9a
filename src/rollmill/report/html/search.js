// Finds tasks by words in any order. Words in double quotes must stand together.
function plain(text) {
  const unaccented = text.replace(/[‘’‛ʼ′´]/g, "'").normalize("NFKD").replace(/[\u0300-\u036f]/g, "");
  return unaccented.toLowerCase().replace(/[“”„]/g, '"').replace(/\s+/g, " ");
}

function searchable(story) {
  if (story.haystack) return story.haystack;
  const said = (each) => [each.text, each.answer, each.feedback, ...each.flags, ...(each.turns ?? []).map((turn) => turn.content)];
  const own = [story.task_id, story.question, story.evidence, story.gold_sql, story.target_json, story.db_id, story.excluded];
  return (story.haystack = plain([...own, ...story.flags, ...Object.values(story.samples).flatMap(said)].join("\n")));
}

// Those whose question holds every word come first.
function search(stories, query) {
  const terms = [...plain(query).matchAll(/"([^"]+)"|[^ "]+/g)].map((match) => match[1] ?? match[0]);
  if (!terms.length) return stories;
  const holds = (text) => terms.every((term) => text.includes(term));
  const found = stories.filter((story) => holds(searchable(story)));
  return [...new Set([...found.filter((story) => holds(plain(story.question))), ...found])];
}
