// The review widget. See reviewing.py for its view and commands.
//
// Keys are ignored while a command awaits its reply, so that no key applies to an unseen case.

const KEY_ALIASES = { arrowright: "s", arrowleft: "b" };
const LABEL_COLUMN_PATTERN = /^(expected|category$|notes$|tags$)/;

/** Render the candidate's position, the decision counts and the progress bar. */
function renderHeader({ index, decisions, fields }) {
  const keptCount = decisions.filter((decision) => decision === true).length;
  const droppedCount = decisions.filter((decision) => decision === false).length;
  const title = fields.length ? `Candidate ${index + 1} of ${decisions.length}` : "End of review";
  return [
    createElement(
      ".head",
      createElement("strong", title),
      createElement("span.muted.grow", "model-written and model-labelled"),
      createElement("span.focus-hint", "Click to use the keyboard"),
      createElement("span", `${keptCount} kept, ${droppedCount} dropped`),
    ),
    renderMeter(decisions.length, ["done", keptCount], ["skipped", droppedCount]),
  ];
}

/** Render a candidate's [name, text] fields as two panes: its inputs, and its labels. */
function renderCandidate(fields) {
  const isLabel = ([name]) => LABEL_COLUMN_PATTERN.test(name);
  const renderField = ([name, text]) => renderTextField(name, text);
  return [
    createElement(".pane", fields.filter((field) => !isLabel(field)).map(renderField)),
    createElement(".pane", fields.filter(isLabel).map(renderField)),
  ];
}

function renderEndScreen() {
  const code = createElement("code", "suite.add(…)");
  return createElement(".empty", createElement("p", code, " adds those that you kept."));
}

/** Mount the widget in `container`, and return a cleanup function. anywidget calls this. */
function renderWidget({ model, el: container }) {
  let view;
  const connection = new KernelConnection(model);

  const header = createElement("div");
  const panes = createElement(".panes");
  const errorNotice = createElement("div");
  const keepButton = createKeyButton("p", "Keep", "pass");
  const dropButton = createKeyButton("f", "Drop", "fail");
  const toolbar = createElement(
    ".bar",
    keepButton,
    dropButton,
    createElement("span.grow"),
    createKeyButton("s", "Skip"),
    createKeyButton("b", "Back"),
  );
  const root = mountPanel(
    container,
    "labelling",
    header,
    panes,
    toolbar,
    connection.notice,
    errorNotice,
  );

  /** Create a button that acts like `key`. It ignores the second click of a double click. */
  function createKeyButton(key, label, className = "") {
    const onclick = (event) => {
      if (event.detail <= 1) handleKey(key);
    };
    const shortcut = createElement("kbd", key.toUpperCase());
    return createElement(`button.${className}`, { onclick }, label, shortcut);
  }

  /** Send the command of a lowercase key: p keeps, f drops, s skips and b goes back. */
  function handleKey(key) {
    if (connection.isAwaitingReply || !/^[pfsb]$/.test(key)) return;
    const nextIndex = view.index + (key === "b" ? -1 : 1);
    if (nextIndex < 0 || nextIndex > view.decisions.length) return;
    root.focus();
    if (key === "p" || key === "f") {
      connection.sendCommand("save_decision", { index: view.index, keep: key === "p" });
    } else {
      connection.sendCommand("select", { index: nextIndex });
    }
  }

  root.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
    const key = event.key.toLowerCase();
    handleKey(KEY_ALIASES[key] ?? key);
  });

  return observeTrait(model, "view", (newView) => {
    view = newView;
    connection.recordMessage();
    setChildren(header, renderHeader(view));
    setChildren(panes, view.fields.length ? renderCandidate(view.fields) : renderEndScreen());
    keepButton.ariaPressed = String(view.decisions[view.index] === true);
    dropButton.ariaPressed = String(view.decisions[view.index] === false);
    setChildren(errorNotice, renderError(view.error));
  });
}

export default { render: renderWidget };
