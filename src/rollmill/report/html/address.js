// What the page shows is kept in its address, as #section?name=value, so links, a reload and Back all agree.
function readAddress(hash = location.hash) {
  const [section, query] = hash.slice(1).split(/\?(.*)/s);
  return { ...Object.fromEntries(new URLSearchParams(query)), section };
}

function addressOf({ section, ...view }) {
  const query = String(new URLSearchParams(Object.entries(view).filter(([, value]) => value)));
  return `#${section}${query && "?"}${query.replaceAll("%2F", "/").replaceAll("%3A", ":")}`;
}

// A small change makes no step for Back.
function amendAddress(changes) {
  history.replaceState(history.state, "", addressOf({ ...readAddress(), ...changes }));
}

// `node` is a node's path or a pair's name.
function viewOf(task, node = "") {
  return { section: "tasks", task: task.task_id, of: task.tree, node };
}

function linkTo(view, text) {
  return Object.assign(element("a", "", text), { href: addressOf(view) });
}

// The address then names this place, within the list as it is.
function copyButton(view) {
  const button = Object.assign(element("button", "copy", "Copy link"), { type: "button", ariaLive: "polite" });
  button.addEventListener("click", async () => {
    amendAddress(view);
    try {
      await navigator.clipboard.writeText(location.href);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Copy it from the address bar"; // a page served over plain HTTP has no clipboard
    }
  });
  button.addEventListener("blur", () => (button.textContent = "Copy link"));
  return button;
}

// The address follows what the reader opens. Enter and Space on a summary are clicks too.
function addressed(details, task, node = "") {
  details.dataset.node = node;
  details.firstChild.addEventListener("click", () => {
    const shown = readAddress();
    const isShown = shown.task === task.task_id && (shown.of ?? task.tree) === task.tree;
    if (!details.open) amendAddress(viewOf(task, node));
    else if (isShown && !node) amendAddress({ task: "", of: "", node: "" });
    else if (isShown && shown.node === node) amendAddress({ node: "" });
  });
  return details;
}
