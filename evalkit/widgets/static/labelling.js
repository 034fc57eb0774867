// The labelling widget. See labelling.py for its view and commands.
//
// At most one command awaits a reply. Keys pressed in the meantime are queued, and each applies
// to the output that is displayed when it is dequeued.

const KEY_QUEUE_TIMEOUT_MS = 2000;
const TIMEOUT_MESSAGE =
  "Waiting for the kernel, so keys are off. If it restarted, run this cell again.";
const NAVIGATION_COMMANDS_BY_KEY = {
  s: "skip",
  arrowright: "skip",
  b: "back",
  arrowleft: "back",
  u: "undo",
};
// Fractions of the pane's height.
const SCROLL_FRACTIONS_BY_KEY = { PageDown: 0.9, PageUp: -0.9, ArrowDown: 0.15, ArrowUp: -0.15 };
const HANDLED_KEY_PATTERN = /^(.|Enter|Escape|Backspace|ArrowLeft|ArrowRight)$/;
const SCORE_KEY_PATTERN = /^([\d-]|Enter)$/;

/** Render the output's position, the label counts, the agreement and the progress bar. */
function renderHeader({ progress, card, scorer, labeller }) {
  const { labelled, skipped, total, agreed, agreement } = progress;
  const title = card
    ? `Output ${formatNumber(card.position)} of ${formatNumber(total)}`
    : "Spot-check";
  return [
    createElement(
      ".head",
      createElement("strong", title),
      createElement("span.muted.grow", joinWithDots([card?.case_id, scorer, labeller])),
      createElement("span.focus-hint", "Click to use the keyboard"),
      createElement(
        "span.count",
        `${formatNumber(labelled)} labelled`,
        skipped > 0 && `, ${formatNumber(skipped)} skipped`,
      ),
      labelled > 0 &&
        createElement(
          "span.agreement",
          { title: `${agreed} of ${labelled} agree, weighted by the sampling` },
          createElement("strong", `${(100 * agreement).toFixed(0)}%`),
          " agreement",
        ),
    ),
    renderMeter(total, ["done", labelled], ["skipped", skipped]),
  ];
}

/** Render a card's input pane, its output pane, and its rubric pane if it has one. */
function renderCard(card) {
  const thresholdText = card.criteria.length ? ` · passes at ${card.pass_at}` : "";
  return [
    createElement(
      ".pane",
      renderTextField("Input", card.input),
      card.files.length > 0 && renderSection("Attachments", renderAttachments(card.files)),
      card.columns.map(([name, text]) => renderTextField(name, text)),
    ),
    createElement(
      ".pane",
      card.steps.length > 0 && renderSection("Transcript", renderTranscript(card.steps)),
      renderTextField("Output", card.output, "output"),
    ),
    (card.rubric || thresholdText) &&
      createElement(".pane.rubric", renderTextField(`Rubric${thresholdText}`, card.rubric)),
  ];
}

function renderEndScreen({ progress: { labelled, skipped }, labels_file_name }) {
  let summary = `${formatNumber(labelled)} saved in ${labels_file_name}.`;
  if (skipped) summary += ` Run this cell again for the ${formatNumber(skipped)} that you skipped.`;
  return createElement(
    ".empty",
    createElement("strong", skipped ? "End of the sample" : "Sample complete"),
    createElement("p", summary),
    createElement(
      "p",
      createElement("code", "run.agreement()"),
      " gives the agreement and the corrected pass rate.",
    ),
  );
}

/** Render a label beside the judge's verdict, or a placeholder if there is no `feedback` yet. */
function renderFeedback(feedback) {
  if (!feedback) {
    return createElement("span.muted", "The judge's verdict appears here once you have answered.");
  }
  const { position, label, verdict, reason } = feedback;
  const criterionNames = Object.keys(verdict.criteria);
  const renderGrade = (grader, { passed, criteria }) => {
    const scores = criterionNames.filter((name) => name in criteria).map((name) => criteria[name]);
    const badge = renderStatusBadge(passed ? "pass" : "fail");
    return createElement("span", `${grader} `, badge, " ", scores.join(" · "));
  };
  return [
    label.passed === verdict.passed
      ? createElement("strong", `Output ${position}: agreed`)
      : createElement("strong.disagreement", `Output ${position}: disagreed`),
    renderGrade("You", label),
    renderGrade("Judge", verdict),
    createElement("span.reason.muted", reason),
  ];
}

/** Mount the widget in `container`, and return a cleanup function. anywidget calls this. */
function renderWidget({ model, el: container }) {
  let view;
  let pendingCommand = null; // the name of the command that awaits a reply
  let isTimedOut = false;
  let timeoutId;
  const keyQueue = [];
  let scores; // a score or null for each criterion
  let typedDigits; // the digits typed so far of the next score
  let savedNote; // as the input holds it: an <input> strips the line breaks of the label's note

  const header = createElement("div");
  const panes = createElement(".panes");
  const criteriaGrid = createElement(".criteria");
  const notice = createElement("div");
  const feedbackArea = createElement(".feedback", { role: "status" });
  const noteInput = createElement("input.note", {
    oninput: storeNoteDraft,
    placeholder: "Note (N), saved with your answer",
    ariaLabel: "Note",
  });
  const passButton = createVerdictButton("p", "Pass", "pass");
  const failButton = createVerdictButton("f", "Fail", "fail");
  const skipButton = createNavigationButton("s", "Skip");
  const cardControls = [passButton, failButton, noteInput, skipButton];
  const toolbar = createElement(
    ".bar",
    cardControls,
    createNavigationButton("b", "Back"),
    createNavigationButton("u", "Undo"),
  );
  const root = mountPanel(
    container,
    "labelling",
    header,
    panes,
    criteriaGrid,
    toolbar,
    notice,
    feedbackArea,
  );

  // Buttons

  /** Create a button that acts like `key`. Like the key, a click is queued if a reply is due. */
  function createNavigationButton(key, label) {
    const onclick = () => {
      root.focus();
      handleKey(key);
    };
    return createElement("button", { onclick }, label, createElement("kbd", key.toUpperCase()));
  }

  /** Create the Pass or the Fail button, which acts like `key`. */
  function createVerdictButton(key, label, className) {
    const onclick = createAnswerClickHandler(() => handleKey(key));
    const shortcut = createElement("kbd", key.toUpperCase());
    return createElement(`button.${className}`, { onclick }, label, shortcut);
  }

  /**
   * Create a click handler that calls `action`, unless the click could apply to the next output:
   * the second click of a double click, or a click during any command other than saving a note.
   */
  function createAnswerClickHandler(action) {
    return (event) => {
      root.focus();
      if (event.detail <= 1 && (!isBlocked() || pendingCommand === "save_note")) action();
    };
  }

  // Commands

  /** Return whether new commands must wait for the kernel. */
  function isBlocked() {
    return pendingCommand !== null || isTimedOut;
  }

  /** Send a command, and block further commands until the next view arrives. */
  function sendBlockingCommand(command, commandArguments) {
    pendingCommand = command;
    root.ariaBusy = "true";
    timeoutId = setTimeout(handleTimeout, KEY_QUEUE_TIMEOUT_MS);
    sendCommand(model, command, commandArguments);
  }

  /**
   * Discard the queued keys, and ignore further keys until the next view arrives.
   *
   * A user who gets no response presses the key again, which must not label unseen outputs.
   */
  function handleTimeout() {
    isTimedOut = true;
    keyQueue.length = 0;
    setChildren(notice, createElement(".notice", TIMEOUT_MESSAGE));
  }

  /** Send the label of the current output. If `passed` is null, the scores determine it. */
  function sendAnswer(passed) {
    const namedScores = view.card.criteria.map(([name], index) => [name, scores[index]]);
    sendBlockingCommand("save_answer", {
      position: view.card.position,
      passed,
      criteria: Object.fromEntries(namedScores.filter(([, score]) => score !== null)),
      note: hasUnsavedNote() ? noteInput.value : null,
    });
  }

  // The note

  function hasUnsavedNote() {
    return Boolean(view.card) && noteInput.value !== savedNote;
  }

  /** Send the note if it has changed, unless commands are blocked. */
  function sendNote() {
    if (!hasUnsavedNote() || isBlocked()) return;
    sendBlockingCommand("save_note", { position: view.card.position, text: noteInput.value });
  }

  function getNoteDraftKey() {
    return `evalkit note ${view.card_key}`;
  }

  /** Copy the note to the tab's storage, because the kernel writes it only with a label. */
  function storeNoteDraft() {
    writeTabStorage(getNoteDraftKey(), noteInput.value);
  }

  /** Apply a key to the note. This handles Enter, Escape, and characters that were queued. */
  function handleNoteKey(key) {
    if (key === "Enter" || key === "Escape") {
      root.focus();
      sendNote();
    } else if (key === "Backspace") {
      noteInput.value = noteInput.value.slice(0, -1);
    } else if (key.length === 1) {
      noteInput.value += key;
    }
    storeNoteDraft();
  }

  // Criterion scores

  /** Return the index of the first criterion that has no score, or -1. */
  function findUnscoredCriterion() {
    return scores.indexOf(null);
  }

  /** Set a criterion's score, and send the answer if every criterion now has one. */
  function setScore(criterionIndex, score) {
    scores[criterionIndex] = score;
    typedDigits = "";
    if (findUnscoredCriterion() < 0) sendAnswer(null);
    updateScoreButtons();
  }

  /** Clear the typed digits, or the last score if there are none. */
  function clearLastScore() {
    const lastIndex = scores.findLastIndex((score) => score !== null);
    if (lastIndex >= 0 && !typedDigits) scores[lastIndex] = null;
    typedDigits = "";
    updateScoreButtons();
  }

  /**
   * Apply a digit, a minus sign or Enter to the first unscored criterion.
   *
   * A score is set once no other score starts with its digits: on a scale to 10, 1 needs Enter.
   */
  function handleScoreKey(key) {
    const isEnter = key === "Enter";
    if (isEnter && !typedDigits) return;
    if (findUnscoredCriterion() < 0) scores.fill(null); // typing replaces all the saved scores
    const criterionIndex = findUnscoredCriterion();
    const [, anchors] = view.card.criteria[criterionIndex];
    const scale = anchors.map(([score]) => String(score));
    const prefix = isEnter ? typedDigits : typedDigits + key;
    const matches = scale.filter((score) => score.startsWith(prefix));
    if (matches.includes(prefix) && (matches.length === 1 || isEnter)) {
      setScore(criterionIndex, Number(prefix));
      return;
    }
    if (matches.length) {
      typedDigits = prefix;
    } else {
      typedDigits = "";
      setChildren(notice, renderError(`Score from ${scale[0]} to ${scale.at(-1)}.`));
    }
    updateScoreButtons();
  }

  // The keyboard

  /** Apply a key to the current output, or queue it if a reply is due. */
  function handleKey(key) {
    if (isBlocked()) {
      if (!isTimedOut) keyQueue.push(key);
    } else if (document.activeElement === noteInput) {
      handleNoteKey(key);
    } else {
      handleShortcut(key);
    }
  }

  /** Apply a key that was pressed outside the note. */
  function handleShortcut(key) {
    setChildren(notice);
    const lowercaseKey = key.toLowerCase();
    const navigationCommand = NAVIGATION_COMMANDS_BY_KEY[lowercaseKey];
    if (navigationCommand && hasUnsavedNote()) {
      keyQueue.unshift(key); // navigate after the note is saved
      sendNote();
    } else if (navigationCommand) {
      sendBlockingCommand(navigationCommand);
    } else if (view.card) {
      if (lowercaseKey === "p" || lowercaseKey === "f") sendAnswer(lowercaseKey === "p");
      else if (lowercaseKey === "n") noteInput.focus();
      else if (key === "Backspace") clearLastScore();
      else if (view.card.criteria.length && SCORE_KEY_PATTERN.test(key)) handleScoreKey(key);
    }
  }

  /** Scroll the focused pane, or else the output pane, by the distance of the event's key. */
  function scrollPane(event) {
    const pane = event.target.closest(".ekw-pane") ?? panes.querySelector(".ekw-pane:nth-child(2)");
    if (!pane || pane.scrollHeight <= pane.clientHeight) return;
    event.preventDefault();
    pane.scrollBy(0, SCROLL_FRACTIONS_BY_KEY[event.key] * pane.clientHeight);
  }

  root.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (key in SCROLL_FRACTIONS_BY_KEY) {
      scrollPane(event);
      return;
    }
    const editsNote = target === noteInput && !isBlocked() && key !== "Enter" && key !== "Escape";
    const activatesButton = target.tagName === "BUTTON" && (key === "Enter" || key === " ");
    if (editsNote || activatesButton || !HANDLED_KEY_PATTERN.test(key)) return;
    event.preventDefault();
    if (!event.repeat) handleKey(key); // a key that is held down counts once
  });
  root.addEventListener("focusout", (event) => {
    if (!root.contains(event.relatedTarget)) sendNote();
  });
  model.on("comm_live_update", handleTimeout); // the kernel has restarted

  // Rendering

  /** Render a criterion, with a button for each [score, description] anchor. */
  function renderCriterion([name, anchors], criterionIndex) {
    const renderAnchor = ([score, description]) => {
      const onclick = createAnswerClickHandler(() => setScore(criterionIndex, score));
      return createElement(
        "button.anchor",
        { value: score, onclick, tabIndex: -1 },
        createElement("kbd", score),
        description && createElement("span", description),
      );
    };
    return createElement(
      ".criterion",
      createElement(".label", name),
      createElement(".anchors", anchors.map(renderAnchor)),
    );
  }

  /** Highlight the selected scores, and the criterion that the next digit applies to. */
  function updateScoreButtons() {
    criteriaGrid.querySelectorAll(".ekw-criterion").forEach((criterion, index) => {
      criterion.classList.toggle("ekw-current", index === findUnscoredCriterion());
      for (const button of criterion.querySelectorAll("button")) {
        button.ariaPressed = String(Number(button.value) === scores[index]);
      }
    });
  }

  /** Display the view's card with its saved scores, or the end screen if there is no card. */
  function resetCard() {
    const { card } = view;
    scores = [...(card?.scores ?? [])];
    typedDigits = "";
    setChildren(panes, card ? renderCard(card) : renderEndScreen(view));
    panes.classList.toggle("ekw-tall", card?.files.length > 0 || card?.steps.length > 0);
    setChildren(criteriaGrid, card?.criteria.map(renderCriterion));
    updateScoreButtons();
  }

  /** Load the card's note, or else an unanswered card's draft. `keepText` preserves the input. */
  function resetNote({ keepText }) {
    const typedText = noteInput.value;
    noteInput.value = view.card?.note ?? "";
    savedNote = noteInput.value;
    if (keepText) {
      noteInput.value = typedText;
    } else if (view.card?.passed === null) {
      noteInput.value ||= readTabStorage(getNoteDraftKey()) ?? "";
    }
  }

  function updateToolbar() {
    const savedVerdict = view.card?.passed ?? null;
    passButton.ariaPressed = String(savedVerdict === true);
    failButton.ariaPressed = String(savedVerdict === false);
    skipButton.firstChild.textContent = savedVerdict === null ? "Skip" : "Next";
    for (const control of cardControls) control.disabled = !view.card;
  }

  return observeTrait(model, "view", (newView) => {
    const isSameCard = view && view.card?.position === newView.card?.position;
    const isReplyToNote = isSameCard && pendingCommand === "save_note";
    view = newView;
    pendingCommand = null;
    isTimedOut = false;
    clearTimeout(timeoutId);
    root.ariaBusy = "false";

    // A rejected command keeps the typed note and scores. Saving a note keeps the scores.
    const isRejected = isSameCard && view.error;
    if (!isRejected) {
      resetNote({ keepText: isReplyToNote && document.activeElement === noteInput });
      if (!isReplyToNote) resetCard();
    }
    setChildren(header, renderHeader(view));
    setChildren(notice, renderError(view.error));
    setChildren(feedbackArea, renderFeedback(view.feedback));
    updateToolbar();

    // After an error, each queued key would apply to the output before the intended one.
    if (view.error) keyQueue.length = 0;
    while (keyQueue.length && !isBlocked()) handleKey(keyQueue.shift());
  });
}

export default { render: renderWidget };
