// The embedded data, and the pieces that everything is drawn from. Text only ever enters the page as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("embedded").textContent);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const spaced = (name) => name.replaceAll("_", " ");

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// What stands between backticks is code.
function coded(text = "") {
  return text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? element("code", "", part) : part));
}

// Its body is built when first opened, so long lists and wide trees stay quick.
function fold(className, heading, body) {
  const details = element("details", className, element("summary", "", ...heading));
  details.addEventListener("toggle", () => details.append(element("div", "body", ...body())), { once: true });
  return details;
}

// The browser's own event would build the body only later.
function unfold(details) {
  details.open = true;
  details.dispatchEvent(new Event("toggle"));
}

// Which folds are open in and below this one, as nested lists.
function openFolds(details) {
  return details.open && foldsIn(details).map(openFolds);
}

function reopen(details, open) {
  if (!open) return;
  unfold(details);
  foldsIn(details).forEach((each, at) => reopen(each, open[at]));
}

function foldsIn(details) {
  return [...details.querySelectorAll("details")].filter((each) => each.parentNode.closest("details") === details);
}

// The content is a text, or a list of texts and elements.
function block(title, content, className = "") {
  return content && element("div", "block", element("h5", "", title), element("pre", className, ...[content].flat()));
}

function beside(...parts) {
  return element("div", "beside", ...parts);
}

function shellWord(text) {
  if (/^[\w./-]+$/.test(text)) return text;
  return /["$`\\!]/.test(text) ? `'${text.replaceAll("'", "'\\''")}'` : `"${text}"`;
}

function command(...words) {
  return element("code", "command", ["rollmill", ...words].map(shellWord).join(" "));
}
