// The workbench widget. See workbench.py for its traits, view and commands.
//
// A draft is editor text that was neither run nor saved. Drafts exist only in the tab's storage.

const CUSTOM_MODEL_OPTION = "(other)";
const LOADING_INDICATOR_DELAY_MS = 70;
const FILE_STATE_LABELS = { edited: "changed elsewhere", missing: "missing" };

function renderRunningAttemptRow({ number, cases }) {
  return createElement(
    ".row",
    createElement("strong", `#${number}`),
    createElement("span.truncate.muted", cases.replace("category=", "")),
    createElement("span.run-state"),
  );
}

function renderFailureRow({ status, case_id, input, reason }) {
  return createElement(
    ".row",
    createElement(`span.symbol.${status}`, STATUS_SYMBOLS[status]),
    createElement("strong", case_id),
    createElement("span.truncate", input),
    createElement("span.truncate.muted", reason),
  );
}

/** Mount the widget in `container`, and return a cleanup function. anywidget calls this. */
function renderWidget({ model, el: container }) {
  let view = model.get("view");
  const draftsKey = `evalkit drafts ${view.suite_directory} ${view.suite_name}`;
  let drafts = readTabStorage(draftsKey) ?? [];
  let submittedPrompt; // the editor's text when Run was last pressed
  let isStarting = false; // Run was pressed, and the kernel has not replied
  let loadingAttemptNumber = null; // the selected attempt, while its results are overdue
  let loadingTimeoutId;
  let renderedComparisonKey;

  const connection = new KernelConnection(model, {
    onStateChange: updateControls,
    isExpectingProgress: isRunning,
  });
  const attemptActions = {
    selectAttempt,
    restoreAttempt: (number) => sendEditorCommand("restore_attempt", { number }),
    startHoldout: (number) => connection.sendCommand("start_holdout", { number }),
    startSuggestion: (number) => connection.sendCommand("start_suggestion", { number }),
    showMoreCases: (listName) => connection.sendCommand("show_more_cases", { list_name: listName }),
  };

  const editor = createElement("textarea.editor", {
    spellcheck: false,
    ariaLabel: "Prompt",
    oninput: () => setTrait("prompt", editor.value),
  });
  const modelSelect = createElement("select", { ariaLabel: "Model", onchange: handleModelChange });
  const customModelInput = createElement("input", {
    hidden: true,
    placeholder: "Model id",
    ariaLabel: "Model id",
    oninput: () => setTrait("model", customModelInput.value.trim()),
  });
  const casesSelect = createElement("select", {
    ariaLabel: "Cases",
    onchange: () => setTrait("cases", casesSelect.value),
  });
  const runButton = createElement(
    "button.primary",
    { onclick: startAttempt },
    "Run",
    createElement("kbd", "⇧↵"),
  );
  const stopButton = createElement(
    "button",
    { onclick: () => connection.sendCommand("cancel") },
    "Stop",
  );
  const saveButton = createElement("button", { onclick: savePrompt }, "Save");
  const fileStateLabel = createElement("span.muted.grow.state");
  const costLabel = createElement("span.cost");
  const notices = createElement(".notices");
  const historyList = createElement(".list", { role: "listbox", ariaLabel: "Attempts" });
  const resultsArea = createElement(".result");
  // Stop is outside the two elements that are re-rendered, so that a click on it cannot be lost.
  const progressHeader = createElement(".head.grow");
  const progressBody = createElement(".notices");
  const progressArea = createElement(
    ".live",
    createElement(".head", progressHeader, stopButton),
    progressBody,
  );
  const editorColumn = createElement(
    ".editor-column",
    createElement(".head", createElement("strong", view.suite_name), fileStateLabel, saveButton),
    editor,
    createElement(".bar", runButton, casesSelect, modelSelect, customModelInput, costLabel),
  );
  const historyColumn = createElement(
    ".history",
    createElement(".head", createElement(".label", "Attempts")),
    historyList,
  );
  const root = mountPanel(
    container,
    "workbench",
    createElement(".workspace", editorColumn, historyColumn),
    connection.notice,
    notices,
    progressArea,
    resultsArea,
  );

  root.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey || event.shiftKey)) return;
    event.preventDefault();
    startAttempt(event);
  });

  // Commands

  function setTrait(trait, value) {
    model.set(trait, value);
    model.save_changes();
  }

  function isRunning() {
    return "planned_trial_count" in model.get("progress");
  }

  /** Run the editor's prompt. A double click or key repeat is ignored, even after a fast run. */
  function startAttempt(event) {
    if (isStarting || isRunning() || event.repeat || event.detail > 1) return;
    isStarting = true;
    submittedPrompt = editor.value;
    connection.sendCommand("start_attempt", {
      prompt: editor.value,
      model: model.get("model"),
      cases: casesSelect.value,
    });
  }

  function savePrompt() {
    connection.sendCommand("save_prompt", { prompt: editor.value });
  }

  /**
   * Request the results of attempt `number`, compared with `target` or else with its default.
   *
   * A large attempt is slow to compare, so a loading state appears if the reply is late. Showing
   * it immediately would delay every fast reply by one frame.
   */
  function selectAttempt(number, target) {
    if (connection.isClosed) return;
    connection.sendCommand("select_attempt", { number, target });
    clearTimeout(loadingTimeoutId);
    loadingTimeoutId = setTimeout(() => {
      loadingAttemptNumber = number;
      updateHistory();
    }, LOADING_INDICATOR_DELAY_MS);
  }

  /** Apply the model picker's value, or show the text input for "Another model…". */
  function handleModelChange() {
    const isCustom = modelSelect.value === CUSTOM_MODEL_OPTION;
    customModelInput.hidden = !isCustom;
    if (isCustom) customModelInput.focus();
    else setTrait("model", modelSelect.value);
  }

  // Drafts

  function matchesPromptFile(prompt) {
    return prompt === view.saved_prompt && view.prompt_file_state === "same";
  }

  /** Return whether `prompt` is stored in the parent attempt, the file or a running attempt. */
  function isPersisted(prompt) {
    const isRunningPrompt = prompt === submittedPrompt && view.running_attempts.length > 0;
    return prompt === view.parent_prompt || matchesPromptFile(prompt) || isRunningPrompt;
  }

  /** List the drafts whose text differs from the editor's. */
  function listOtherDrafts() {
    return drafts.filter(({ prompt }) => prompt !== editor.value);
  }

  /** List the editor's text and then the other drafts, without any that are persisted. */
  function collectDrafts() {
    const editorDraft = { prompt: editor.value, model: model.get("model"), parent: view.parent };
    return [editorDraft, ...listOtherDrafts()].filter(({ prompt }) => !isPersisted(prompt));
  }

  /** Send a command that replaces the editor's text, after saving that text as a draft. */
  function sendEditorCommand(command, commandArguments) {
    drafts = collectDrafts();
    connection.sendCommand(command, commandArguments);
  }

  /** Move a draft into the editor, with its model and its parent attempt. */
  function restoreDraft(draft) {
    sendEditorCommand("set_parent", { number: draft.parent });
    drafts = drafts.filter((other) => other !== draft);
    setTrait("prompt", draft.prompt);
    setTrait("model", draft.model);
  }

  // Rendering

  /** Update the model picker, unless the user is typing a model id. */
  function updateModelSelect() {
    if (document.activeElement === customModelInput) return;
    const modelIds = new Set([...view.models, model.get("model")].filter(Boolean));
    const options = [...modelIds].map((modelId) => [modelId, modelId]);
    options.push([CUSTOM_MODEL_OPTION, "Another model…"]);
    setOptions(modelSelect, options, model.get("model"));
    modelSelect.hidden = view.models.length === 0;
    customModelInput.hidden = true;
  }

  /** Describe where the prompt is stored, and whether the editor's text is saved. */
  function describePromptFile() {
    if (!view.has_prompt) return `${view.task} takes no prompt`;
    if (!view.prompt_file_name) return "not from a file";
    const editorState = editor.value === view.saved_prompt ? "saved" : "unsaved changes";
    return `${view.prompt_file_name} · ${FILE_STATE_LABELS[view.prompt_file_state] ?? editorState}`;
  }

  /** Update the editor and what depends on its text: the stored drafts, history and buttons. */
  function updateEditor() {
    if (editor.value !== model.get("prompt")) editor.value = model.get("prompt");
    setChildren(fileStateLabel, describePromptFile());
    editor.hidden = !view.has_prompt;
    saveButton.hidden = !view.prompt_file_name;
    drafts = drafts.filter(({ prompt }) => prompt !== view.parent_prompt);
    writeTabStorage(draftsKey, collectDrafts());
    updateHistory();
    updateControls();
  }

  /** Enable or disable a button, without letting the focus leave the widget. */
  function setDisabled(button, isDisabled) {
    if (isDisabled && document.activeElement === button) root.focus({ preventScroll: true });
    button.disabled = isDisabled;
  }

  function describeRunState() {
    if (connection.isClosed) return "interrupted";
    return connection.isUnresponsive ? "no answer" : "running";
  }

  /** Update the buttons and the progress area from the state of the run and the connection. */
  function updateControls() {
    if (!connection.isAwaitingReply) isStarting = false;
    const isSuggesting = model.get("is_suggesting");
    const isRunBlocked = isRunning() || isStarting || connection.isClosed;
    setDisabled(runButton, isRunBlocked);
    setDisabled(saveButton, matchesPromptFile(editor.value) || connection.isClosed);
    for (const button of resultsArea.querySelectorAll(".ekw-billable")) {
      setDisabled(button, isRunBlocked || isSuggesting);
    }
    if (isSuggesting && !isRunning()) {
      setChildren(progressHeader, createElement("strong", "Asking the writer…"));
      setChildren(progressBody);
    }
    progressArea.hidden = !(isRunning() || isSuggesting) || connection.isUnresponsive;
    root.ariaBusy = String(isRunning() && !connection.isUnresponsive);
    for (const label of historyList.querySelectorAll(".ekw-run-state")) {
      label.textContent = describeRunState();
    }
  }

  /** Display the cost estimate, or its error unless the notices already show the same error. */
  function updateCostEstimate({ text, error }) {
    costLabel.className = `ekw-cost ekw-${error ? "bad" : "muted"}`;
    setChildren(costLabel, text ?? (error !== view.error && error));
  }

  function markCostEstimateStale() {
    costLabel.classList.add("ekw-stale");
  }

  /** Render a warning if the prompt file was edited or removed externally. Else return null. */
  function renderPromptFileWarning() {
    const fileName = view.prompt_file_name;
    if (view.prompt_file_state === "edited") {
      const onclick = () => sendEditorCommand("reload_prompt");
      const loadButton = createElement("button", { onclick }, "Load the file");
      return renderWarning(`${fileName} was changed outside the workbench.`, loadButton);
    }
    if (view.prompt_file_state === "missing") {
      return renderWarning(`${fileName} was moved or deleted. Save writes it again.`);
    }
    return null;
  }

  function updateNotices() {
    if (view.error === costLabel.textContent) setChildren(costLabel); // show each error once
    setChildren(
      notices,
      renderError(view.error),
      renderPromptFileWarning(),
      view.suggestion_cost && createElement(".muted", view.suggestion_cost),
    );
  }

  /** Render a draft's history row, with its first line that is not in the file or the parent. */
  function renderDraftRow(draft) {
    const existingLines = new Set([view.saved_prompt, view.parent_prompt].join("\n").split("\n"));
    const firstNewLine = draft.prompt.split("\n").find((line) => !existingLines.has(line));
    return createElement(
      "button.row",
      {
        role: "option",
        title: "Put this text back in the editor",
        onclick: () => restoreDraft(draft),
      },
      createElement("strong", "Draft"),
      createElement("span.truncate.muted", firstNewLine ?? draft.prompt),
    );
  }

  /** Render the history row of an attempt that has ended. */
  function renderAttemptRow(attempt) {
    const { number, parent, cases, result, warnings, holdout_pass_rate } = attempt;
    const hasSeveralModels = view.attempts.some((other) => other.model !== attempt.model);
    const metadata = joinWithDots([
      parent > 0 && parent !== number - 1 && `from #${parent}`,
      hasSeveralModels && attempt.model.replace("claude-", ""),
      holdout_pass_rate && `holdout ${holdout_pass_rate}`,
    ]);
    const isSelected = number === (loadingAttemptNumber ?? view.selected_attempt?.number);
    return createElement(
      "button.row",
      { role: "option", ariaSelected: String(isSelected), onclick: () => selectAttempt(number) },
      createElement("strong", `#${number}`),
      createElement("span.truncate.muted", { title: cases }, cases),
      createElement("span.numeric", result),
      createElement(
        "span.metadata",
        warnings.map((warning) => createElement("span.badge.error", warning)),
        metadata && createElement("span.muted", metadata),
      ),
    );
  }

  /** List the drafts and then the attempts, newest first. Dim the results during loading. */
  function updateHistory() {
    const rows = [
      ...listOtherDrafts().map(renderDraftRow),
      ...view.running_attempts.map(renderRunningAttemptRow).reverse(),
      ...view.attempts.map(renderAttemptRow).reverse(),
    ];
    const placeholder = createElement(
      ".empty.muted",
      "Each run is kept here, to compare and restore.",
    );
    setChildren(historyList, rows.length ? rows : placeholder);
    resultsArea.classList.toggle("ekw-stale", loadingAttemptNumber !== null);
  }

  /** Render the selected attempt. If the comparison is the same, keep its lists' scroll state. */
  function updateResults() {
    const results = view.selected_attempt;
    const comparisonKey = `${results?.number} ${results?.comparison_target}`;
    const findLists = () => [
      ...resultsArea.querySelectorAll("details, .ekw-cases, .ekw-categories"),
    ];
    const listStates =
      comparisonKey === renderedComparisonKey
        ? findLists().map(({ open, scrollTop }) => ({ open, scrollTop }))
        : [];
    renderedComparisonKey = comparisonKey;
    setChildren(resultsArea, results && renderAttempt(view, attemptActions));
    if (listStates.length === 0) return;
    findLists().forEach((list, index) => {
      list.open = listStates[index]?.open;
      list.scrollTop = listStates[index]?.scrollTop;
    });
  }

  /** Display the counts, progress bar and recent failures of the running attempt, if any. */
  function updateProgress(progress) {
    connection.recordMessage({ isReply: false });
    if (!isRunning()) return;
    const { title, trial_count, planned_trial_count, status_counts, outage_message } = progress;
    const segments = ["pass", "fail", "error"]
      .filter((status) => status_counts[status])
      .map((status) => [status, status_counts[status]]);
    setChildren(
      progressHeader,
      createElement("strong", title),
      createElement(
        "span.muted.grow",
        `${formatNumber(trial_count)} of ${formatNumber(planned_trial_count)}`,
      ),
      segments.map(([status, count]) =>
        createElement(`span.badge.${status}`, `${STATUS_SYMBOLS[status]} ${formatNumber(count)}`),
      ),
    );
    setChildren(
      progressBody,
      renderMeter(planned_trial_count, ...segments),
      outage_message && renderWarning(outage_message),
      progress.recent_failures.map(renderFailureRow),
    );
  }

  function handleViewChange(newView) {
    view = newView;
    loadingAttemptNumber = null;
    clearTimeout(loadingTimeoutId);
    setOptions(casesSelect, view.case_choices, model.get("cases"));
    // The selected choice may no longer exist, in which case the first is now selected.
    if (casesSelect.value !== model.get("cases")) setTrait("cases", casesSelect.value);
    updateNotices();
    updateResults();
    updateModelSelect();
    updateEditor();
    connection.recordMessage();
  }

  const unsubscribeFunctions = [
    observeTrait(model, "view", handleViewChange),
    observeTrait(model, "prompt", updateEditor),
    observeTrait(model, "model", updateModelSelect),
    observeTrait(model, "cases", (choice) => (casesSelect.value = choice)),
    ...["prompt", "model", "cases"].map((trait) =>
      observeTrait(model, trait, markCostEstimateStale),
    ),
    observeTrait(model, "cost_estimate", updateCostEstimate),
    observeTrait(model, "progress", updateProgress),
    observeTrait(model, "is_suggesting", updateControls),
  ];
  // This has no reply timeout, because the kernel may be busy with later cells, as after Run All.
  sendCommand(model, "start_background_tasks");
  return () => unsubscribeFunctions.forEach((unsubscribe) => unsubscribe());
}

export default { render: renderWidget };
