// DOM and messaging helpers for all the widgets. This file is prepended to each widget's module.

const REPLY_TIMEOUT_MS = 4000;
const KERNEL_UNRESPONSIVE_MESSAGE =
  "The kernel is not answering. It may be busy. If it restarted, run this cell again.";
const KERNEL_RESTARTED_MESSAGE =
  "The kernel was restarted, and whatever it was running has stopped. Run this cell again.";
const STATUS_SYMBOLS = { pass: "✓", fail: "✕", error: "!" };

/**
 * Create an element from a selector such as "span.muted.grow".
 *
 * The tag defaults to div, and each class gets the prefix "ekw-". If the first of `children` is a
 * plain object, it sets the element's properties. The rest are passed to `setChildren`.
 */
function createElement(selector, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classNames.filter(Boolean).map((name) => `ekw-${name}`));
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return setChildren(element, ...children);
}

/**
 * Replace an element's children, and return the element.
 *
 * Arrays are flattened, and falsy values other than 0 are skipped. Strings become text nodes, so
 * they are never parsed as HTML.
 */
function setChildren(element, ...children) {
  const hadFocus = element.contains(document.activeElement);
  element.replaceChildren(...children.flat(3).filter((child) => child || child === 0));
  // If the focus left the widget, the notebook would receive the next key.
  if (hadFocus) element.closest(".ekw-panel").focus({ preventScroll: true });
  return element;
}

/** Append a widget's focusable root to `container`. Keys in it do not reach the notebook. */
function mountPanel(container, name, ...children) {
  const properties = { tabIndex: 0, role: "group", ariaLabel: name };
  const root = createElement(`.panel.${name}`, properties, ...children);
  root.dataset.lmSuppressShortcuts = "true";
  root.addEventListener("keydown", (event) => {
    event.stopPropagation();
    // Saving the notebook is the only shortcut that is forwarded.
    if ((event.ctrlKey || event.metaKey) && event.key === "s") {
      event.preventDefault();
      container.dispatchEvent(new KeyboardEvent("keydown", event));
    }
  });
  container.append(root);
  return root;
}

/** Call `listener` with a trait's value now and on each change. Return an unsubscribe function. */
function observeTrait(model, trait, listener) {
  const notifyListener = () => listener(model.get(trait));
  model.on(`change:${trait}`, notifyListener);
  notifyListener();
  return () => model.off(`change:${trait}`, notifyListener);
}

/** Set a <select>'s options from [value, label] pairs. Select `selectedValue`, else the first. */
function setOptions(select, options, selectedValue) {
  // Replacing the options closes an open dropdown, so they are replaced only if they differ.
  const optionsJson = JSON.stringify(options);
  if (select.optionsJson !== optionsJson) {
    select.optionsJson = optionsJson;
    select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  }
  select.value = selectedValue;
  if (select.selectedIndex < 0) select.selectedIndex = 0;
}

/** Read a JSON value from the tab's storage, which outlives cells and kernels. Null if absent. */
function readTabStorage(key) {
  try {
    return JSON.parse(sessionStorage.getItem(key));
  } catch {
    return null; // a sandboxed frame has no storage
  }
}

/** Write a JSON value to the tab's storage, if the storage is available. */
function writeTabStorage(key, value) {
  try {
    sessionStorage.setItem(key, JSON.stringify(value));
  } catch {
    // A sandboxed frame has no storage.
  }
}

/** Send a command to the `Panel` in the kernel, which replies by updating the `view` trait. */
function sendCommand(model, command, commandArguments = {}) {
  model.send({ command, arguments: commandArguments });
}

/** Sends commands, and displays a warning in `notice` if the kernel restarts or times out. */
class KernelConnection {
  notice = createElement("div");
  isAwaitingReply = false;
  isUnresponsive = false;
  isClosed = false;

  /**
   * `onStateChange` is called when a flag may have changed. While `isExpectingProgress()` is true,
   * the timeout applies even if no command is awaiting a reply.
   */
  constructor(model, { onStateChange = () => {}, isExpectingProgress = () => false } = {}) {
    this.model = model;
    this.onStateChange = onStateChange;
    this.isExpectingProgress = isExpectingProgress;
    model.on("comm_live_update", () => {
      this.isClosed = true;
      this.isUnresponsive = true;
      clearTimeout(this.timeoutId);
      this.setWarning(KERNEL_RESTARTED_MESSAGE);
    });
  }

  /** Send a command and start the reply timeout, unless the connection is closed. */
  sendCommand(command, commandArguments) {
    if (this.isClosed) return;
    this.isAwaitingReply = true;
    sendCommand(this.model, command, commandArguments);
    this.resetTimeout();
    this.onStateChange();
  }

  /** Record a message from the kernel. Pass `isReply: false` for a progress update. */
  recordMessage({ isReply = true } = {}) {
    if (this.isClosed) return;
    if (isReply) this.isAwaitingReply = false;
    this.isUnresponsive = false;
    this.resetTimeout();
    this.setWarning("");
  }

  /** Cancel the timeout, and start it again if a message is expected. */
  resetTimeout() {
    clearTimeout(this.timeoutId);
    if (!this.isAwaitingReply && !this.isExpectingProgress()) return;
    this.timeoutId = setTimeout(() => {
      this.isUnresponsive = true;
      this.setWarning(KERNEL_UNRESPONSIVE_MESSAGE);
    }, REPLY_TIMEOUT_MS);
  }

  /** Display `text` in `notice`. An empty string clears it. */
  setWarning(text) {
    setChildren(this.notice, text && renderWarning(text));
    this.onStateChange();
  }
}

function formatNumber(value) {
  return value.toLocaleString("en");
}

/** Join the truthy parts with a middle dot. */
function joinWithDots(parts) {
  return parts.filter(Boolean).join(" · ");
}

/** Render an error message. Return a falsy value if there is no `text`. */
function renderError(text) {
  return text && createElement(".notice.bad", { role: "alert" }, text);
}

/** Render a warning, optionally followed by buttons. */
function renderWarning(text, ...buttons) {
  const message = createElement("span.grow", text);
  return createElement(".notice.error", { role: "status" }, message, buttons);
}

/** Render `content` under a label. */
function renderSection(label, content) {
  return createElement(".field", createElement(".label", label), content);
}

/** Render plain text under a label. `classNames` are dot-separated, as in a selector. */
function renderTextField(label, text, classNames = "") {
  return renderSection(label, createElement(`.text.${classNames}`, text));
}

function renderStatusBadge(status) {
  return createElement(`span.badge.${status}`, `${STATUS_SYMBOLS[status]} ${status}`);
}

/** Render a stacked bar from [className, amount] segments. `total` is the full width. */
function renderMeter(total, ...segments) {
  const renderSegment = ([className, amount]) =>
    createElement(`span.${className}`, { style: `width: ${(100 * amount) / total}%` });
  return createElement(".meter", segments.map(renderSegment));
}
