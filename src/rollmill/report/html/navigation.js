// Makes the page show what its address says.
const stagesTree = byId("stages-tree"); // absent where nothing ran

function showStages(wanted) {
  if (!stagesTree) return;
  const options = [...stagesTree.options];
  stagesTree.value = (options.find((each) => each.value === wanted) ?? options.find((each) => each.defaultSelected)).value;
  for (const panel of document.querySelectorAll("[data-tree]")) panel.hidden = panel.dataset.tree !== stagesTree.value;
}

// The focus goes along, so that the keyboard carries on from there.
function goTo(target) {
  if (!target) return;
  const heading = target.querySelector("summary, h2") ?? target;
  if (heading.tagName !== "SUMMARY") heading.tabIndex = -1;
  heading.focus({ preventScroll: true });
  target.scrollIntoView();
}

// The browser restores the scroll of a step that was seen before, so the page must be just as it was left.
function remember() {
  history.replaceState(listState(), "");
}

function showAddress(state, moves = !state) {
  const view = readAddress();
  showStages(view.stages);
  const opened = showTasks(view, state);
  if (moves) goTo((view.section === "tasks" && opened) || byId(view.section));
  remember();
}

// A link to a section or a task keeps the list, and one to a count replaces it.
function follow(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const [shown, wanted, state] = [readAddress(), readAddress(link.hash), listState()];
  const go = (view) => history.pushState(state, "", addressOf({ ...view, ...wanted }));
  if (wanted.task) {
    go({ ...shown, of: "", node: "" });
    showAddress(state, true);
  } else if (link.hash.includes("?")) {
    go({ stages: shown.stages });
    showAddress(null);
  } else {
    go(shown);
    goTo(byId(wanted.section));
  }
}

document.addEventListener("click", follow);
// A fold opens only after its click.
byId("tasks").addEventListener("click", () => setTimeout(remember));
byId("tasks").addEventListener("input", remember);
addEventListener("popstate", (event) => showAddress(event.state));
stagesTree?.addEventListener("input", () => {
  amendAddress({ section: "stages", stages: stagesTree.value });
  showStages(stagesTree.value);
});
showAddress(history.state);
