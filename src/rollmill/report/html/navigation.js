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

function showAddress(moves) {
  const view = readAddress();
  showStages(view.stages);
  const opened = showTasks(view);
  if (moves) goTo((view.section === "tasks" && opened) || byId(view.section));
  history.replaceState("seen", "");
}

function follow(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const [shown, wanted] = [readAddress(), readAddress(link.hash)];
  const changesList = link.hash.includes("?");
  history.pushState("seen", "", addressOf({ ...(changesList ? { stages: shown.stages } : shown), ...wanted }));
  if (changesList) showAddress(true);
  else goTo(byId(wanted.section));
}

document.addEventListener("click", follow);
// The browser itself restores the scroll of a step that was seen before.
addEventListener("popstate", (event) => showAddress(!event.state));
stagesTree?.addEventListener("input", () => {
  amendAddress({ section: "stages", stages: stagesTree.value });
  showStages(stagesTree.value);
});
showAddress(true);
